"""Runs a trained classifier or segmenter on decoded images: a fine-tuned run, or a file that fastssl wrote."""
