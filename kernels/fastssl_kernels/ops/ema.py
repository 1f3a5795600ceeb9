import torch
from torch import Tensor

from . import dispatch


@torch.library.custom_op("fastssl::update_ema", mutates_args=("targets", "cache"))
def update_ema(online: Tensor, rates: Tensor, targets: Tensor, cache: Tensor | None) -> None:
    """Compute `targets[k] += rates[k] * (online - targets[k])` in place.

    Args:
        online: float32 [P], the online weights.
        rates: float32 [K], 1 - tau. float32 represents this more precisely than a tau near 1.
        targets: float32 [K, P].
        cache: [1 + K, P] in a lower precision. Receives the online weights, then the updated targets.
    """
    dispatch.get_backend(online).ema.update_ema(online, rates, targets, cache)
