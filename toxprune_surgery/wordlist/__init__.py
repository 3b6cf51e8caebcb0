"""Word lists, and the matcher that finds their entries in text."""
