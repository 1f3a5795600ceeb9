"""Groups of related images, and splits and folds that keep each group whole."""
