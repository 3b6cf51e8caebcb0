"""The `eval` and `ratings` commands, which run the paper's experiments."""
