"""Loaders read batches of pixels from a prepared dataset."""
