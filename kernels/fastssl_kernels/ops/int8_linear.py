"""A linear layer on tokens for inference, with int8 products. It needs an x86 CPU with AVX2."""

import numpy as np
import torch
from torch import Tensor, nn

from fastssl_kernels.cpu.matmul import BLOCK_COLUMNS, CPU_FEATURES
from fastssl_kernels.cpu.quantized import linear, operands


def supports_weight(weight: Tensor) -> bool:
    is_aligned = weight.ndim == 2 and not len(weight) % BLOCK_COLUMNS and not weight.shape[1] % operands.CHUNK_SIZE
    return is_aligned and weight.is_cpu and weight.dtype == torch.float32 and bool(CPU_FEATURES.get("avx2"))


class Int8Linear:
    """Like `F.linear` in float32, without gradients, and with a relative error of about 1%.

    The mean of each image's tokens is multiplied in float32, since a few of its features are often very large.
    """

    def __init__(self, weight: Tensor) -> None:
        if not supports_weight(weight):
            raise ValueError(f"cannot quantise a {weight.dtype} weight {list(weight.shape)} on {weight.device} to int8")
        self.weight, self.packed_weight = weight, operands.pack_weight(weight.detach())

    def __call__(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        norm: nn.LayerNorm | None = None,
        gain: Tensor | None = None,
        applies_gelu: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Map `x` [images, ..., K] to `gelu(linear(norm(x)) * gain) + residual` [images, ..., N].

        `norm` has a weight [K], and `gain` is [N]. The optional operations need no passes over memory of their own.
        """
        tokens, means = x.contiguous().view(len(x), -1, x.shape[-1]), x.new_zeros(len(x), x.shape[-1])
        (strips, input_scales, output_scales), eps = (
            self.packed_weight,
            np.float32(norm.eps if norm else operands.NO_NORM),
        )
        linear.estimate_mean_tokens(tokens, eps, means)
        mean_inputs = means
        if norm:
            input_scales, mean_inputs = input_scales * norm.weight, means * norm.weight
            mean_inputs += 0 if norm.bias is None else norm.bias
        # For few rows, this is faster than `F.linear`. It also validates the shapes and dtypes.
        mean_outputs = (self.weight @ mean_inputs.T).T.contiguous()
        mean_outputs += 0 if bias is None else bias
        if gain is not None:
            output_scales, mean_outputs = output_scales * gain, mean_outputs * gain
        y = x.new_empty(*x.shape[:-1], len(self.weight))
        outputs = y.flatten(0, -2)
        residuals = outputs[:0] if residual is None else residual.contiguous().view_as(outputs)
        weight = strips, input_scales, output_scales
        linear.forward(tokens.flatten(0, 1), eps, means, mean_outputs, *weight, applies_gelu, residuals, outputs)
        return y
