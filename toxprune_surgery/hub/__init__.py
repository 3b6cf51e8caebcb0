"""The `push` command: upload a pruned checkpoint to the Hub."""
