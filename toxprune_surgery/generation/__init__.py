"""`generate`, and the batched sampling that every command uses to get replies."""
