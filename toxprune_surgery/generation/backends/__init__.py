"""Local and OpenAI-compatible generation backends."""
