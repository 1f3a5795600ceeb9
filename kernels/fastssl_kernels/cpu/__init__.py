"""The Numba backend. The modules of the same name in `ops` document the arguments."""

from . import batch_norm, ema, max_pool, render, warp

__all__ = ["batch_norm", "ema", "max_pool", "render", "warp"]
