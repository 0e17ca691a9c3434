"""The components that MONAI's runner and MONAI Label instantiate. They call :mod:`leanseg.commands`."""
