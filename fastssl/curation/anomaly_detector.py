"""Scores images by the distances of their patches to those of normal images, with a calibrated threshold."""

import itertools
from collections import deque
from collections.abc import Collection, Hashable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.evaluation.conformal import compute_threshold, get_min_sample_count, select_calibration_rows
from fastssl.inference.cache import hash_pixels
from fastssl.inference.image_source import ImageSource
from fastssl.inference.patch_memory import PatchExtractor, PatchMemory
from fastssl_pipelines.grouping.components import merge_equal_values, merge_shared_keys
from fastssl_pipelines.grouping.near_duplicates import find_near_duplicates
from fastssl_pipelines.grouping.signatures import compute_signature
from fastssl_pipelines.sources.samples import SourceSample
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger

TOP_FRACTION = 0.02  # of one window's patches, whose mean distance is the image's score
CALIBRATION_COUNT = 500  # raised to the minimum for a low false-alarm rate
MAX_RETAINED_BYTES = 1 << 28  # of patch grids. Calibration images beyond this are decoded again
# Several photos of one object are often not near-duplicates, and would make each other's held-out scores too low.
HELD_OUT_COUNT = 6
MAX_HELD_OUT_FRACTION = 0.25
MIN_THRESHOLD = 1e-4  # well above the rounding error of a cosine
# A larger component of near-duplicates shows a fixed camera's view, which new images share, and not one object.
MAX_DUPLICATE_COUNT = 8
MAX_DUPLICATE_FRACTION = 0.1


def iter_patch_grids(
    extractor: PatchExtractor, source: ImageSource, selected_names: Collection[str] | None = None
) -> Iterator[tuple[SourceSample, np.ndarray, Tensor]]:
    """Yield each sample, its pixels and its patch features [H, W, D]."""
    pending = deque[tuple[SourceSample, np.ndarray]]()

    def iter_pixels() -> Iterator[np.ndarray]:
        for image in source.decode_images(selected_names):
            pending.append(image)
            yield image[1]

    for patch_grid in extractor.extract_patches(iter_pixels()):
        yield *pending.popleft(), patch_grid


def compute_score(distances: Tensor) -> float:
    return distances.flatten().topk(max(1, round(TOP_FRACTION * min(distances.shape) ** 2))).values.mean().item()


def _find_groups(group_keys: list[list[Hashable]], signatures: np.ndarray) -> np.ndarray:
    duplicate_ids = find_near_duplicates(signatures)
    max_size = max(MAX_DUPLICATE_COUNT, MAX_DUPLICATE_FRACTION * len(signatures))
    rows = np.flatnonzero(np.bincount(duplicate_ids)[duplicate_ids] <= max_size)
    return merge_equal_values(merge_shared_keys(np.arange(len(signatures)), group_keys), duplicate_ids[rows], rows)


class AnomalyDetector:
    """Builds a patch memory from `normal`, and sets `threshold` by scoring those images without their own patches.

    Args:
        has_known_groups: Whether the groups of `normal` cover every relation between its images. Otherwise an
            image's most similar images are held out with it.
    """

    def __init__(
        self, extractor: PatchExtractor, normal: ImageSource, false_alarm_rate: float, has_known_groups: bool
    ) -> None:
        self.rows_by_hash: dict[str, int] = {}  # exact duplicates share a row
        self.labels: set[str] = set()
        names, retained_grids = self._read_images(extractor, normal)
        min_count = get_min_sample_count(false_alarm_rate)
        if len(names) < min_count:
            raise UsageError(
                f"--normal has {len(names):,} distinct image(s), and --false-alarm-rate {false_alarm_rate:g} needs "
                f"at least {min_count:,}: pass more images or a higher rate"
            )
        if not self.group_ids.any():
            raise UsageError(
                "the --normal images are one group, and the threshold needs at least two: pass unrelated images, "
                "or --groups none unless they are near-duplicates or parts of one file"
            )
        self.held_out_count = 0 if has_known_groups else min(HELD_OUT_COUNT, int(MAX_HELD_OUT_FRACTION * len(names)))
        rows = select_calibration_rows(self.group_ids, max(CALIBRATION_COUNT, min_count))
        grids = ((row, retained_grids.pop(row)) for row in rows if row in retained_grids)
        missing_rows = {names[row]: row for row in rows if row not in retained_grids}
        decoded = iter_patch_grids(extractor, normal, missing_rows) if missing_rows else ()
        grids_by_row = itertools.chain(grids, ((missing_rows[sample.name], grid) for sample, _, grid in decoded))
        scores = {row: compute_score(self.compute_distances(grid, row)) for row, grid in grids_by_row}
        threshold, rate = compute_threshold(np.array([*scores.values()]), self.group_ids[[*scores]], false_alarm_rate)
        self.threshold, self.false_alarm_rate = max(threshold, MIN_THRESHOLD), rate
        if rate > false_alarm_rate:
            logger.warning(
                f"--normal has {len(np.unique(self.group_ids))} groups of related images, and --false-alarm-rate "
                f"{false_alarm_rate:g} needs {min_count:,}: up to {rate:.0%} of a new group may be false alarms"
            )

    def _read_images(self, extractor: PatchExtractor, normal: ImageSource) -> tuple[list[str], dict[int, Tensor]]:
        """Fill the memory and find the groups. Return each row's name, and the patch grids of the first rows."""
        names: list[str] = []
        group_keys: list[list[Hashable]] = []
        signatures, mean_patches = bytearray(), bytearray()  # an array for each image would fragment the heap
        retained_grids, byte_count = {}, 0
        self.memory = PatchMemory()
        for sample, pixels, patch_grid in iter_patch_grids(extractor, normal):
            row = self.rows_by_hash.setdefault(hash_pixels(pixels), len(names))
            if row == len(names):
                names.append(sample.name)
                group_keys.append([])
                signatures += compute_signature(pixels).tobytes()
                mean_patches += patch_grid.mean((0, 1)).numpy().tobytes()
                self.memory.add_image(row, patch_grid)
                if (byte_count := byte_count + patch_grid.nbytes) <= MAX_RETAINED_BYTES:
                    retained_grids[row] = patch_grid
            group_keys[row] += [*sample.groups, *[sample.parent_id] * (sample.parent_id is not None)]
            self.labels |= {sample.label.name} if sample.label else set()
        self.mean_patches = F.normalize(torch.frombuffer(mean_patches, dtype=torch.float32).view(len(names), -1))
        self.group_ids = _find_groups(group_keys, np.frombuffer(signatures, np.uint8).reshape(len(names), -1))
        return names, retained_grids

    def compute_distances(self, patch_grid: Tensor, normal_row: int | None = None) -> Tensor:
        """Return the distances [H, W]. The normal image `normal_row` is not compared with itself or related images."""
        if normal_row is None:
            return self.memory.compute_distances(patch_grid)
        is_held_out = self.group_ids == self.group_ids[normal_row]
        similarities = (self.mean_patches @ self.mean_patches[normal_row]).numpy()
        is_held_out[np.argsort(np.where(is_held_out, -np.inf, -similarities))[: self.held_out_count]] = True
        return self.memory.compute_distances(patch_grid, is_held_out)
