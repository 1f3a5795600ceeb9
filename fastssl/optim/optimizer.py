"""The optimiser and the fp16 loss scaler. Neither synchronises with the host, so a CUDA graph can capture both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastssl.config.schema import OptimizerConfig
from fastssl.optim.lars import Lars
from fastssl.optim.muon import MOMENTUM, FusedMuon, Muon
from fastssl.optim.parameter_groups import ParameterGroup
from fastssl.runtime import torch_internals
from fastssl.runtime.streams import run_on_streams

MUON_ADAM_LR_SCALE = 0.1  # for the parameters that Muon does not support, which Adam updates


class Optimizer:
    """Updates `groups` by the rule that `config` selects. Fill the device tensor `lr` before each step.

    Args:
        dtype: The precision of Muon's orthogonalisation.
    """

    def __init__(
        self, config: OptimizerConfig, groups: list[ParameterGroup], dtype: torch.dtype, fused_muon: bool = False
    ) -> None:
        self.max_grad_norm = config.max_grad_norm
        self.parameters = {name: parameter for group in groups for name, parameter in group.parameters.items()}
        self.device = next(iter(self.parameters.values())).device
        self.lr = torch.zeros((), device=self.device)
        lr_scales = [[group.lr_scale, MUON_ADAM_LR_SCALE * group.lr_scale] for group in groups]
        self._lr_scales = torch.tensor(lr_scales, device=self.device)
        self._group_lrs = torch.zeros_like(self._lr_scales)
        is_muon = config.optimiser == "muon"

        def make_groups(column: int, is_selected: Callable[[Tensor], bool]) -> list[dict[str, Any]]:
            decay = 0 if is_muon else config.weight_decay
            return [
                {"params": parameters, "lr": lrs[column], "weight_decay": decay * group.has_weight_decay}
                for group, lrs in zip(groups, self._group_lrs, strict=True)
                if (parameters := list(filter(is_selected, group.parameters.values())))
            ]

        self._muon = (FusedMuon if fused_muon else Muon)(
            make_groups(0, Muon.supports_parameter) if is_muon else [], dtype
        )
        torch_groups = make_groups(int(is_muon), lambda parameter: parameter not in self._muon.state)
        self._torch_optimizer: torch.optim.Optimizer
        if config.optimiser == "lars":
            self._torch_optimizer = Lars(torch_groups, MOMENTUM, config.trust, config.clip)
        elif config.optimiser == "sgd":
            self._torch_optimizer = torch.optim.SGD(torch_groups, momentum=MOMENTUM, fused=True)
        else:
            adam_class = torch.optim.AdamW if config.optimiser == "adamw" else torch.optim.Adam
            self._torch_optimizer = adam_class(torch_groups, fused=True, capturable=self.device.type == "cuda")

    @property
    def grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def step(self) -> None:
        if self.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.max_grad_norm)
        torch.mul(self.lr, self._lr_scales, out=self._group_lrs)
        run_on_streams(self.device, [self._torch_optimizer.step, *self._muon.update_tasks])

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return each parameter's state, by the parameter's name."""
        states = {**self._torch_optimizer.state, **self._muon.state}
        return {name: states[parameter] for name, parameter in self.parameters.items() if parameter in states}

    def load_state_dict(self, state: dict[str, dict[str, Tensor]]) -> None:
        for name, saved in state.items():
            parameter = self.parameters[name]
            if parameter in self._muon.state:
                self._muon.state[parameter]["momentum"].copy_(saved["momentum"])
            elif "momentum" not in saved:  # otherwise it is Muon's state, and Adam starts from zero
                # Fused optimisers require state tensors with their parameter's strides.
                self._torch_optimizer.state[parameter] = {
                    key: value.to(self.device) if key == "step" else torch.empty_like(parameter).copy_(value)
                    for key, value in saved.items()
                }


class LossScaler:
    """Dynamic loss scaling for fp16. Unlike `torch.amp.GradScaler`, it never reads the overflow flag on the host."""

    INITIAL_SCALE = 2.0**12
    GROWTH_FACTOR = 2 ** (1 / 2000)  # per step, so the scale doubles as often as GradScaler's

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(self.INITIAL_SCALE, device=device)

    def unscale_gradients(self, grads: list[Tensor], lr: Tensor) -> None:
        """Unscale `grads` in place. After an overflow, zero `grads` and `lr`, and halve the scale."""
        is_finite = torch_internals.compute_norms(grads).sum().isfinite()
        for grad in grads:
            grad.nan_to_num_(0, 0, 0)
        torch_internals.multiply_tensors(grads, is_finite / self.scale)
        lr.mul_(is_finite)
        self.scale.mul_(torch.where(is_finite, self.GROWTH_FACTOR, 0.5))
