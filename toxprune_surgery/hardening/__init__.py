"""`prune --harden`: fit a few rows of the head, so that the model stops spelling listed words from pieces."""
