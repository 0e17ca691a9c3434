"""Choose the slices or 2D images to label next."""
