"""Human-readable tables, plots and HTML reports."""
