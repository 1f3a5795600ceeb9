"""Removes the near-duplicate and blank frames of one video while it is decoded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fastssl_pipelines.grouping.signatures import compute_signature, match_signatures

HISTORY_LENGTH = 256  # each frame is compared with this many of the last frames that were kept
NOISE_TOLERANCE = 2  # in 8-bit values
MAX_BLANK_FRAMES = 16


def _has_near_duplicate(signature: np.ndarray, history: deque[np.ndarray]) -> bool:
    if not history:
        return False
    differences = abs(np.array(history, np.int16) - signature)
    nearest = int(differences.sum(1).argmin())
    # `match_signatures` matches no thumbnail without contrast.
    return differences[nearest].max() <= 1 or bool(match_signatures(signature[None], history[nearest][None])[0])


def _is_blank(pixels: np.ndarray, signature: np.ndarray) -> bool:
    color = signature[:3].astype(np.int16)
    return all(abs(values - color).max() <= NOISE_TOLERANCE for values in (signature[:-1].reshape(-1, 3), pixels))


def filter_frames[Frame](frames: Iterable[Frame], get_pixels: Callable[[Frame], np.ndarray]) -> Iterator[Frame]:
    """Yield the distinct `frames`, whose pixels are uint8 [H, W, 3].

    Blank frames are yielded only if there are no others. They recur in unrelated videos, which would become one group.
    """
    history = deque[np.ndarray](maxlen=HISTORY_LENGTH)
    blank_frames, has_content = list[Frame](), False
    for frame in frames:
        signature = compute_signature(pixels := get_pixels(frame))
        if _has_near_duplicate(signature, history):
            continue
        history.append(signature)
        if not _is_blank(pixels, signature):
            has_content = True
            yield frame
        elif not has_content and len(blank_frames) < MAX_BLANK_FRAMES:
            blank_frames.append(frame)
    yield from () if has_content else blank_frames
