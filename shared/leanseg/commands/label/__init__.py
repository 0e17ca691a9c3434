"""The ``label`` command: install MONAI Label, and serve leanseg bundles with it."""
