"""LARS (You et al., 2017), with learning rates that are device tensors."""

from typing import Any

import torch
from torch import Tensor

from fastssl.runtime.torch_internals import compute_norms


class Lars(torch.optim.SGD):
    """SGD with momentum that first scales each matrix's gradient by its trust ratio. Vectors are not decayed."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float, trust_coefficient: float, clip: bool) -> None:
        # The decay is added to the scaled gradient, so SGD must not apply it again.
        groups = [group | {"weight_decay": 0, "decay": group["weight_decay"]} for group in groups]
        super().__init__(groups, momentum=momentum, fused=True)
        self.trust_coefficient, self.clip = trust_coefficient, clip

    def _scale_gradients(self, matrices: list[Tensor], lr: Tensor, decay: float) -> None:
        grads: list[Tensor] = [matrix.grad for matrix in matrices]  # type: ignore[misc]
        weight_norms, grad_norms = compute_norms(matrices), compute_norms(grads)
        ratios = self.trust_coefficient * weight_norms / (grad_norms + decay * weight_norms + 1e-8)
        if self.clip:
            ratios = (ratios / lr).clamp_max(1)
        is_scaled = (weight_norms > 0) & (grad_norms > 0)
        gains, decays = torch.where(is_scaled, ratios, 1), torch.where(is_scaled, ratios * decay, 0)
        for matrix, grad, gain, scaled_decay in zip(matrices, grads, gains, decays, strict=True):
            grad.mul_(gain).addcmul_(matrix, scaled_decay)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if matrices := [weight for weight in group["params"] if weight.ndim > 1 and weight.grad is not None]:
                self._scale_gradients(matrices, group["lr"], group["decay"])
        super().step()
