"""Converts a source into an immutable prepared dataset, and caches the result."""
