"""The last pass of rendering and warping: normalise float32 pixels and convert them to the output dtype."""

import numpy as np

from .jit import compile_serial, f32, store_float, u64

BLOCK_PIXELS = 256


@compile_serial
def tile_normalization(normalization: np.ndarray) -> np.ndarray:
    """Repeat the scales and offsets [2, C] for a block of pixels, so that one flat loop handles any channel count."""
    channels = normalization.shape[1]
    tiled = np.empty((2, BLOCK_PIXELS * channels), f32)
    for term in range(2):
        for channel in range(channels):
            for pixel in range(BLOCK_PIXELS):
                tiled[term, u64(pixel * channels + channel)] = normalization[term, channel]
    return tiled


@compile_serial
def store_normalized(view: np.ndarray, tiled: np.ndarray, out: np.ndarray) -> None:
    """`view` and `out` are flat and channels-last, and `tiled` is from `tile_normalization`."""
    scale, offset = tiled[0], tiled[1]
    for start in range(0, len(out), len(scale)):
        source, target = view[start:], out[start : start + len(scale)]
        for i in range(len(target)):
            store_float(target, i, source[i] * scale[i] + offset[i])
