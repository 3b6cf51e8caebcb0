"""A tokenizer as plain data: vocabulary, encoding, merge repair and id remapping."""
