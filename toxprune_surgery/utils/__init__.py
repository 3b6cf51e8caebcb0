"""Shared utilities: errors, progress reporting, option groups, and text and table I/O."""
