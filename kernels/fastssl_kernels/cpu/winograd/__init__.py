"""A 3 x 3 convolution by Winograd's algorithm."""
