"""Column indices of a view's augmentation parameters: one float32 row holds all random values of one view."""

TOP, LEFT, HEIGHT, WIDTH = 0, 1, 2, 3  # the crop box, in source pixels
ORIENTATION = 4  # a bit mask of FLIP_X, FLIP_Y and TRANSPOSE
ORDER = 5  # four columns: the jitter operations in order of application, or NO_JITTER
FACTOR = 9  # four columns: the jitter factors, indexed by operation
GRAYSCALE = 13
SIGMA = 14  # of the Gaussian blur; 0 disables it
SOLARIZE = 15
COLUMN_COUNT = 16

# The jitter operations, numbered as in torchvision.
BRIGHTNESS, CONTRAST, SATURATION, HUE = 0, 1, 2, 3
NO_JITTER = -1

# The flips are applied before the transpose. The three bits cover all eight flips and 90-degree rotations.
FLIP_X, FLIP_Y, TRANSPOSE = 1, 2, 4

# `ops.limit_brightness` estimates a crop's mean from a square grid of SAMPLE_GRID_SIZE ** 2 pixels.
SAMPLE_GRID_SIZE = 8
MAX_MEAN_BRIGHTNESS = 0.9
