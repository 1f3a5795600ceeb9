import numpy as np
from numba import prange
from torch import Tensor

from .jit import compile_parallel

BLOCK_SIZE = 4096  # a block of online weights stays in the L1 cache while all targets read it


@compile_parallel
def _ema_update_kernel(online: np.ndarray, rates: np.ndarray, targets: np.ndarray) -> None:
    for block in prange(-(-len(online) // BLOCK_SIZE)):
        start = block * BLOCK_SIZE
        weights = online[start : start + BLOCK_SIZE]
        for k in range(len(targets)):
            target, rate = targets[k, start : start + BLOCK_SIZE], rates[k]
            for i in range(len(weights)):
                target[i] += rate * (weights[i] - target[i])


def update_ema(online: Tensor, rates: Tensor, targets: Tensor, cache: Tensor | None) -> None:
    _ema_update_kernel(online, rates, targets)
    if cache is not None:
        cache[0] = online
        cache[1:] = targets
