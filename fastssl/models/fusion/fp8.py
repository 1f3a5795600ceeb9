"""FP8 linear layers, for inference only."""

import torch
from torch import Tensor, nn

from fastssl.runtime import torch_internals
from fastssl_pipelines.utils.errors import UsageError

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16  # cuBLAS needs both feature dimensions to be multiples of this
MIN_COMPUTE_CAPABILITY = (8, 9)  # Ada


def _quantize_tensor(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `values` in FP8 and their per-tensor scale, which maps the largest magnitude to the format's maximum."""
    scale = values.abs().amax().float().clamp_min(1e-12) / torch.finfo(FP8).max
    return (values.float() / scale).to(FP8), scale


class Fp8Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        rows, row_scale = _quantize_tensor(x.flatten(0, -2).contiguous())
        weight, weight_scale = _quantize_tensor(self.weight)
        bias = None if self.bias is None else self.bias.bfloat16()
        outputs = torch_internals.run_scaled_matmul(rows, weight.T, row_scale, weight_scale, bias)
        return outputs.unflatten(0, x.shape[:-1])


def check_fp8_support(device: torch.device, dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        raise UsageError(f"--fp8-targets needs bf16, not {dtype}: pass --precision bf16, or remove it")
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < MIN_COMPUTE_CAPABILITY:
        raise UsageError(f"--fp8-targets needs compute capability 8.9, not {capability[0]}.{capability[1]}: remove it")


def replace_linear(module: nn.Module) -> nn.Module | None:
    if type(module) is not nn.Linear or module.in_features % ALIGNMENT or module.out_features % ALIGNMENT:
        return None
    module.__class__ = Fp8Linear
    return module
