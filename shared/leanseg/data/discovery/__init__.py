"""Discovery of cases in directories and datalists."""
