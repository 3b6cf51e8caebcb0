"""Argument parsing and rendering, with one module for each command."""
