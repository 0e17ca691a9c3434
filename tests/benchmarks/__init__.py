"""Accuracy runs and timings. They are programs and not tests: see ``docs/results.md`` and ``docs/performance.md``."""
