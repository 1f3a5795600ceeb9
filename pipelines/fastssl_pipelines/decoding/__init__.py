"""Decoding of image files into pixel arrays."""
