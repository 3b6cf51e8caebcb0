"""Input masking: a tokenizer and a chat template that replace each listed word before the model reads it."""
