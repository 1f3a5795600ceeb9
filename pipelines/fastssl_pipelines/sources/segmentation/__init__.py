"""Pairs images with their segmentation masks or annotations, and infers the classes that those encode."""
