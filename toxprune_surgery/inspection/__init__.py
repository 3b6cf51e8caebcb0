"""The `inspect` command: describe a pruned checkpoint, or compare two."""
