"""Decoders for image file formats."""
