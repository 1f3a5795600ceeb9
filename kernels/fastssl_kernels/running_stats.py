from typing import NamedTuple

from torch import Tensor


class RunningStats(NamedTuple):
    """Batch norm's running statistics. The first `view_count` views of a batch update them, in order."""

    mean: Tensor
    variance: Tensor
    batch_count: Tensor
    view_count: int
    momentum: float | None
