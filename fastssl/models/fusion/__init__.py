"""Fusions: rewrites that make a network faster and keep the names of its weights."""
