"""Block word list entries or token ids during generation."""
