"""Write a pruned checkpoint: shards, staging, model card and summary."""
