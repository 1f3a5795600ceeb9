"""Tone-maps HDR video to SDR. The transfer functions are those of ITU-R BT.2100."""

from functools import cache

import cv2
import numpy as np

REFERENCE_WHITE_NITS = 203
HLG_PEAK_NITS = 1000
HLG_SYSTEM_GAMMA = 1.2
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
KNEE = 0.7  # of reference white; brighter values are compressed
DISPLAY_GAMMA = 2.4


@cache
def _build_linear_table(is_hlg: bool) -> np.ndarray:
    """Return the linear value of each 16-bit code: scene light in [0, 1] for HLG, and nits for PQ."""
    signal = np.linspace(0, 1, 2**16)
    if is_hlg:
        values = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        power = signal ** (1 / 78.84375)
        values = 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    return values.astype(np.float32)


def apply_tone_mapping(pixels: np.ndarray, is_hlg: bool) -> np.ndarray:
    """Convert uint16 BT.2020 RGB [H, W, 3], in HLG or else PQ, to uint8 BT.709 RGB."""
    nits = _build_linear_table(is_hlg)[pixels]
    if is_hlg:
        nits *= HLG_PEAK_NITS * (nits @ BT2020_LUMINANCE)[..., None] ** (HLG_SYSTEM_GAMMA - 1)
    linear = cv2.transform(nits, BT2020_TO_BT709 / REFERENCE_WHITE_NITS).clip(0)
    # Scaling all channels by one factor preserves the hue.
    peak = linear.max(2, keepdims=True).clip(KNEE)
    excess = (peak - KNEE) / (1 - KNEE)
    linear *= (KNEE + (1 - KNEE) * excess / (1 + excess)) / peak
    return (255 * linear ** (1 / DISPLAY_GAMMA)).round().astype(np.uint8)
