"""`verify`: check a pruned checkpoint by reading its files from disk."""
