"""The run directory, and the steps before and after the training loop."""
