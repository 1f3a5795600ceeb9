"""Measures the peak tensor memory of a training step, with and without --grad-checkpointing.

The step runs on fake tensors, so any batch size takes seconds and needs no GPU. The CUDA libraries and the allocator
use additional memory. Options of `fastssl train` configure the step.
"""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode

from fastssl.commands import parser
from fastssl.config.recipes import load_recipe
from fastssl.engine.trainer import Trainer
from fastssl.runtime import torch_internals
from fastssl.training.run_spec import create_trainer
from fastssl_pipelines.preparation.prepare import open_dataset

DEFAULT_OPTIONS: dict[str, Any] = {
    "data": "shapes",
    "backbone": "vit_base_patch16_224",
    "size": 224,
    "precision": "bf16",
}
OPTIMIZER_STATE_COUNT = 2  # tensors per parameter for Adam; other optimisers have one


class MemoryTracker:
    """Counts the storage of each new tensor until it is freed."""

    def __init__(self) -> None:
        self.live: dict[int, int] = {}
        self.peak = 0

    def __call__(self, _: Any, tensors: list[Tensor]) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, FakeTensor)):
            if id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))


def measure_peak_bytes(trainer: Trainer) -> int:
    step, objective = trainer.step_runner, trainer.objective
    step.copy_inputs(trainer.schedule.step_count - 1, next(trainer.iter_batches(0, 1)))
    images, targets = step.transform.render(step.pixels)
    tracker = MemoryTracker()
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch_internals.OperatorTraceMode(tracker):
        outputs = step.forward({name: mode.from_tensor(views) for name, views in images.items()}, targets)
        torch.autograd.grad(objective(outputs)["loss"], list(step.optimizer.parameters.values()))
    tensors_per_parameter = 1 + len(set(trainer.config.objective.target_decays)) + OPTIMIZER_STATE_COUNT
    return tracker.peak + tensors_per_parameter * sum(parameter.nbytes for parameter in objective.parameters())


def main() -> None:
    options = DEFAULT_OPTIONS | parser.parse_arguments(["train", *sys.argv[1:]])
    del options["command"]
    for checkpointing in (False, True):
        config = load_recipe(**options, grad_checkpointing=checkpointing)
        trainer = create_trainer(config, open_dataset(config.dataset.data), torch.device("cpu"))
        mode = "with" if checkpointing else "without"
        peak_gb = measure_peak_bytes(trainer) / 1e9
        print(f"Batch {trainer.config.schedule.batch_size}, {mode} checkpointing: {peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
