"""The dataset cache, and sampling of training batches."""
