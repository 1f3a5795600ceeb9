"""Lets accuracy and mIoU share the forward pass of an image that has both a label and a mask."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastssl.inference.extractor import FeatureExtractor
from fastssl_pipelines.storage.splits import Subset


class SharedPassExtractor:
    """Caches the pooled features that come with feature maps. It is valid for one dataset and one set of weights."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        self.extractor = extractor
        self._features: dict[tuple[str, int], Tensor] = {}

    def iter_feature_maps(self, subset: Subset) -> Iterator[Tensor]:
        pairs = (pair for batch in self.extractor.iter_dense_batches(subset) for pair in zip(*batch, strict=True))
        for index, (features, feature_map) in zip(subset.indices.tolist(), pairs, strict=True):
            if not self.extractor.transform.is_cropping:  # feature maps are never cropped
                self._features[subset.split, index] = features
            yield feature_map

    def extract_features(self, subset: Subset, description: str | None = None) -> Tensor:
        """Return the pooled features [N, D], running the backbone only on the uncached images."""
        keys = [(subset.split, index) for index in subset.indices.tolist()]
        is_cached = np.array([key in self._features for key in keys], bool)
        if not is_cached.any():
            return self.extractor(subset, description)
        uncached = iter(() if is_cached.all() else self.extractor(subset.select_by_mask(~is_cached), description))
        return torch.stack([self._features[key] if key in self._features else next(uncached) for key in keys])
