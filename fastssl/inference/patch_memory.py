"""Patch features, and a memory of bounded size that covers those of normal images (Roth et al., 2022)."""

import math
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.inference.extractor import FeatureExtractor
from fastssl.inference.neighbors import compute_max_similarities, matmul_transposed
from fastssl.models.dense_features import LocalFeatureBackbone
from fastssl_pipelines.utils.errors import UsageError

MAX_FEATURE_DIM = 512
MAX_PATCH_COUNT = 1 << 14  # 32 MiB at MAX_FEATURE_DIM
IMAGE_CORESET_FRACTION = 1 / 8
MIN_IMAGE_CORESET_SIZE = 64
CANDIDATE_COUNT = 128


@cache
def _make_projection(feature_dim: int) -> Tensor:
    return torch.randn(MAX_FEATURE_DIM, feature_dim, generator=torch.Generator().manual_seed(0))


class PatchExtractor(FeatureExtractor):
    dense_backbone_class = LocalFeatureBackbone

    def extract_patches(self, images: Iterable[np.ndarray]) -> Iterator[Tensor]:
        """Yield unit vectors [H, W, D] on the CPU for each decoded image. A wide feature map is randomly projected."""
        for batch in self.iter_image_batches(images):
            for feature_map in self.extract_feature_maps(batch):
                patches = feature_map.flatten(1).T.contiguous().cpu()
                if not patches.sum().isfinite():
                    raise UsageError("the model returns values that are not finite: pass --precision fp32")
                if patches.shape[1] > MAX_FEATURE_DIM:
                    patches = matmul_transposed(patches, _make_projection(patches.shape[1]))
                yield F.normalize(patches).unflatten(0, feature_map.shape[1:])


def select_coreset(patches: Tensor, count: int) -> list[int]:
    """Return `count` indices of unit vectors [N, D], each the farthest from those before it (greedy k-centre).

    Each round selects among the CANDIDATE_COUNT farthest vectors for as long as no other can be farther, so that the
    similarities of all N are updated by one matrix product for many selections.
    """
    indices = [0]
    new_indices, similarities = indices.copy(), torch.full((len(patches),), -torch.inf)
    while len(indices) < count:
        similarities = similarities.maximum(compute_max_similarities(patches, patches[new_indices]))
        similarities[new_indices] = torch.inf
        values, candidates = (part.numpy() for part in similarities.topk(min(len(patches), CANDIDATE_COUNT), 0, False))
        gram, bound, new_indices = matmul_transposed(*[patches[candidates]] * 2).numpy(), values[-1], []
        np.fill_diagonal(gram, np.inf)
        while len(indices) + len(new_indices) < count and values[farthest := values.argmin()] <= bound:
            new_indices.append(int(candidates[farthest]))
            values = np.maximum(values, gram[farthest])
        indices += new_indices
    return indices


class PatchMemory:
    """Holds a coreset of each added image. Above MAX_PATCH_COUNT, all are reduced to a coreset of half that size."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)
        self.image_indices = np.empty(0, int)  # the image of each patch

    @property
    def patches(self) -> Tensor:
        return self._buffer[: len(self.image_indices)]

    def add_image(self, image_index: int, patch_grid: Tensor) -> None:
        patches = patch_grid.flatten(0, 1)
        self._buffer.resize_(MAX_PATCH_COUNT, patches.shape[1])  # allocates on the first call
        count = max(MIN_IMAGE_CORESET_SIZE, math.ceil(IMAGE_CORESET_FRACTION * len(patches)))
        count = min(count, len(patches), MAX_PATCH_COUNT // 4)
        if len(self.image_indices) + count > MAX_PATCH_COUNT:
            indices = select_coreset(self.patches, MAX_PATCH_COUNT // 2)
            self._buffer[: len(indices)], self.image_indices = self._buffer[indices], self.image_indices[indices]
        self.image_indices = np.append(self.image_indices, [image_index] * count)
        self.patches[-count:] = patches[select_coreset(patches, count)]

    def compute_distances(self, patch_grid: Tensor, is_excluded: np.ndarray | None = None) -> Tensor:
        """Return the cosine distance [H, W] of each patch to the memory, without the images that the mask excludes."""
        mask = None if is_excluded is None else torch.from_numpy(is_excluded[self.image_indices])
        similarities = compute_max_similarities(patch_grid.flatten(0, 1), self.patches, mask)
        return (1 - similarities).clamp_min(0).view(patch_grid.shape[:2])
