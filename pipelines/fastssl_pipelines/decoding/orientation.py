"""The eight orientations of EXIF and TIFF."""

import cv2
import numpy as np

HORIZONTALLY_FLIPPED = (2, 3, 6, 7)  # after any transposition
VERTICALLY_FLIPPED = (3, 4, 7, 8)
TRANSPOSED = (5, 6, 7, 8)


def _is_rgb(pixels: np.ndarray) -> bool:
    """Whether OpenCV applies, which is several times faster than NumPy on these pixels."""
    return pixels.dtype == np.uint8 and pixels.shape[2] == 3


def transpose_image(pixels: np.ndarray) -> np.ndarray:
    return cv2.transpose(pixels) if _is_rgb(pixels) else pixels.swapaxes(0, 1).copy()


def apply_orientation(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Rotate and flip `pixels` [H, W, C]. An invalid `orientation` is ignored, as in image viewers."""
    if orientation in TRANSPOSED:
        pixels = transpose_image(pixels)
    if orientation in HORIZONTALLY_FLIPPED:
        pixels = cv2.flip(pixels, 1) if _is_rgb(pixels) else pixels[:, ::-1]
    return pixels[::-1].copy() if orientation in VERTICALLY_FLIPPED else pixels
