"""Scores how unlike the labelled images an image is. It is stored with a classifier, at one byte for each feature."""

import base64
import json
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fastssl.inference.neighbors import matmul_transposed

MIN_THRESHOLD = 1e-4  # well above the rounding error of a cosine


def quantize_features(features: Tensor) -> np.ndarray:
    """Return int8 [N, D], each row at its own scale, which a cosine ignores."""
    return (127 * F.normalize(features, torch.inf)).round().char().numpy()


class OutlierDetector:
    """A score is the mean cosine distance to the `neighbor_count` nearest `codes`, divided by `threshold`.

    An outlier scores over 1, as up to `false_alarm_rate` of ordinary images do.
    """

    def __init__(
        self, codes: np.ndarray, neighbor_count: int, threshold: float = 1, false_alarm_rate: float = 0
    ) -> None:
        self.codes = codes
        self.neighbor_count = neighbor_count
        self.threshold = max(threshold, MIN_THRESHOLD)
        self.false_alarm_rate = false_alarm_rate
        self._bank = F.normalize(torch.tensor(codes).float())

    def compute_scores(self, features: Tensor, is_excluded: Tensor | None = None) -> np.ndarray:
        """Score the CPU `features` [N, D], without the rows of `codes` that `is_excluded` [N, M] marks."""
        similarities = matmul_transposed(F.normalize(features), self._bank)
        if is_excluded is not None:
            similarities.masked_fill_(is_excluded, -1)
        return (1 - similarities.topk(self.neighbor_count).values.mean(1)).numpy() / self.threshold

    def serialize(self) -> str:
        fields = {name: getattr(self, name) for name in ("neighbor_count", "threshold", "false_alarm_rate")}
        return json.dumps(
            fields | {"shape": self.codes.shape, "codes": base64.b64encode(self.codes.tobytes()).decode()}
        )

    @classmethod
    def parse(cls, text: str | bytes) -> Self:
        """Invert `serialize`. Invalid text raises ValueError, KeyError or TypeError."""
        fields = dict(json.loads(text))
        codes = np.frombuffer(base64.b64decode(fields.pop("codes")), np.int8).reshape(fields.pop("shape"))
        return cls(codes, **fields)
