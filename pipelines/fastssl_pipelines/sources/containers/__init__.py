"""Readers for files that each contain many images."""
