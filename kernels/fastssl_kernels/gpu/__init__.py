"""The Triton backend. The modules of the same name in `ops` document the arguments."""

import os

from . import batch_norm, batch_norm_relu_pool, conv1x1_stats, ema, max_pool, muon, render, warp

__all__ = ["batch_norm", "batch_norm_relu_pool", "conv1x1_stats", "ema", "max_pool", "muon", "render", "warp"]

# The kernels were tuned with fused multiply-add, which Triton 3.10 disables by default. It is read at compile time.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
