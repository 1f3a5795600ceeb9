"""Feature extraction with a frozen backbone: encoders, preprocessing, caching and nearest-neighbour search."""
