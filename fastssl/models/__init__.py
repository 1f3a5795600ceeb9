"""Backbones, heads, and the wrappers that train them on all views in one batch."""
