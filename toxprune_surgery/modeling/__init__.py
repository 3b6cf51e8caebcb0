"""Load models and tokenizers with stock transformers."""
