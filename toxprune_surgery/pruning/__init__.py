"""`prune`: write the pruned checkpoint."""
