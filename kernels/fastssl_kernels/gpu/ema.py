import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = tl.constexpr(1024)


@triton.jit
def _ema_update_kernel(
    online_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    cache_ptr: tl.tensor | None,
    numel: tl.tensor,
    TARGET_COUNT: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = offsets < numel
    online = tl.load(online_ptr + offsets, mask)
    if cache_ptr is not None:
        tl.store(cache_ptr + offsets, online, mask)
    for k in tl.static_range(TARGET_COUNT):
        target = tl.load(targets_ptr + offsets, mask)
        target += tl.load(rates_ptr + k) * (online - target)
        tl.store(targets_ptr + offsets, target, mask)
        offsets += numel
        if cache_ptr is not None:
            tl.store(cache_ptr + offsets, target, mask)


def update_ema(online: Tensor, rates: Tensor, targets: Tensor, cache: Tensor | None) -> None:
    target_count, numel = targets.shape
    _ema_update_kernel[(triton.cdiv(numel, BLOCK_SIZE.value),)](online, rates, targets, cache, numel, target_count)
