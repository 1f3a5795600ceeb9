"""K exponential moving averages of one network, updated in a single pass over its weights."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.runtime import torch_internals
from fastssl_kernels import ops
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.views.renderer import pin_if_cuda

ALIGNMENT = 64  # in elements; cuDNN and Triton are faster on aligned tensors


def _get_memory_order(tensor: Tensor) -> tuple[int, ...]:
    """Return the dimensions from outermost to innermost."""
    return tuple(sorted(range(tensor.ndim), key=lambda dim: (-tensor.stride()[dim], tensor.size(dim) == 1)))


class FlatEMA:
    """Moves a model's parameters and named `buffers` into one flat tensor [P], and keeps K averages as [K, P]."""

    def __init__(self, model: nn.Module, decays: Sequence[float], buffers: Collection[str] = ()) -> None:
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.parameters |= {name: model.get_buffer(name) for name in buffers}
        tensor_types = {(parameter.dtype, parameter.device) for parameter in self.parameters.values()}
        if [dtype for dtype, _ in tensor_types] != [torch.float32]:
            raise UsageError(f"an EMA needs float32 parameters on one device, not {tensor_types}: use autocast")
        self._layout = {}
        length = 0
        for name, parameter in self.parameters.items():
            self._layout[name] = (length, parameter.shape, _get_memory_order(parameter))
            length += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
        self.online = parameter.new_zeros(length)
        for name, view in self.unflatten_row(self.online).items():
            self.parameters[name].data = view.copy_(self.parameters[name].detach())
        self.averages = self.online.repeat(len(decays), 1)
        self.update_rates = self.online.new_empty(len(decays))
        self.low_precision_weights: Tensor | None = None
        self.set_decays(decays)

    def enable_low_precision_cache(self, dtype: torch.dtype) -> Tensor:
        """Return [1 + K, P] in `dtype`: the parameters, then the averages. Every `update` refreshes it."""
        self.low_precision_weights = torch.cat([self.online[None], self.averages]).to(dtype)
        return self.low_precision_weights

    def unflatten_row(self, row: Tensor) -> dict[str, Tensor]:
        """Return views of `row` with the names, shapes and strides of the model's parameters."""
        return {
            name: row[start : start + shape.numel()]
            .view([shape[dim] for dim in order])
            .movedim(tuple(range(len(order))), order)
            for name, (start, shape, order) in self._layout.items()
        }

    def set_decays(self, decays: Sequence[float]) -> None:
        if len(decays) != len(self.update_rates) or not all(0 <= decay <= 1 for decay in decays):
            raise UsageError(f"decays is {tuple(decays)}: pass one decay between 0 and 1 for each target")
        update_rates = torch.tensor([1 - decay for decay in decays])
        self.update_rates.copy_(pin_if_cuda(update_rates, self.update_rates.device), non_blocking=True)

    def update(self) -> None:
        ops.update_ema(self.online, self.update_rates, self.averages, self.low_precision_weights)


class MultiTargetEMA(FlatEMA):
    """K exponential moving averages of a model, for a custom training loop.

    `targets` holds the K copies, which receive no gradient. `update()` moves their parameters towards the
    model's and copies its buffers, such as BatchNorm statistics. `set_decays(decays)` applies a schedule.

    Args:
        model: Has float32 parameters and is already on its device. They are moved into one buffer.
        decays: One decay between 0 and 1 for each target.
    """

    def __init__(self, model: nn.Module, decays: Sequence[float] = (0.99,)) -> None:
        if len(decays) == 0:
            raise UsageError("decays is empty: pass one decay between 0 and 1 for each target")
        self.model = model
        self.targets = nn.ModuleList(copy.deepcopy(model) for _ in decays).requires_grad_(False)
        super().__init__(model, decays)
        for target, row in zip(self.targets, self.averages, strict=True):
            for name, view in self.unflatten_row(row).items():
                target.get_parameter(name).data = view
        self._data_pointers = self._get_data_pointers()

    def _get_data_pointers(self) -> list[int]:
        return [parameter.data_ptr() for module in (self.model, self.targets) for parameter in module.parameters()]

    @torch.no_grad()
    def update(self) -> None:
        if not torch.compiler.is_compiling() and self._get_data_pointers() != self._data_pointers:
            raise UsageError("the parameters moved after MultiTargetEMA was created: call .to() before creating it")
        super().update()
        if buffers := list(self.model.buffers()):
            torch_internals.copy_tensors(list(self.targets.buffers()), buffers * len(self.targets))


class _StraightThrough(torch.autograd.Function):
    """Returns `copies` in place of `parameters`, and casts all their gradients back in one kernel launch."""

    @staticmethod
    def forward(ctx: Any, copies: Sequence[Tensor], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        outputs = tuple(copy.detach() for copy in copies)
        frozen = [output for output, parameter in zip(outputs, parameters, strict=True) if not parameter.requires_grad]
        ctx.mark_non_differentiable(*frozen)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        defined_grads = {index: grad for index, grad in enumerate(grads) if grad is not None}
        float_grads = {index: torch.empty_like(ctx.parameters[index]) for index in defined_grads}
        torch_internals.copy_tensors(list(float_grads.values()), list(defined_grads.values()))
        return None, *map(float_grads.get, range(len(grads)))


class LowPrecisionWeightCache:
    """16-bit copies of the weights, refreshed by the EMA kernel, which replace autocast's per-layer casts."""

    def __init__(self, network: nn.Module, ema: FlatEMA, dtype: torch.dtype) -> None:
        self.ema = ema
        self.rows = ema.enable_low_precision_cache(dtype)
        # Subclasses are excluded, because they may transform their weights in float32 before the cast.
        layers = (layer for layer in network.modules() if type(layer) in (nn.Conv2d, nn.Linear))
        cached = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
        self.parameters = {name: parameter for name, parameter in network.named_parameters() if parameter in cached}
        self.online = self.unflatten_row(self.rows[0])

    def unflatten_row(self, row: Tensor) -> dict[str, Tensor]:
        """Return the cached weights in one of `rows`, by parameter name."""
        return {name: copy for name, copy in self.ema.unflatten_row(row).items() if name in self.parameters}

    def get_trainable_weights(self) -> dict[str, Tensor]:
        """Return the student's cached weights, through which gradients reach its parameters."""
        copies = _StraightThrough.apply(list(self.online.values()), *self.parameters.values())
        return dict(zip(self.online, copies, strict=True))

    def refresh_rows(self) -> None:
        """Copy the weights again after they changed outside a step, as on loading a checkpoint."""
        self.rows[0] = self.ema.online
        self.rows[1:] = self.ema.averages
