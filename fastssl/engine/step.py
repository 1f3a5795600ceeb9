"""One training step. The host writes its inputs to static tensors, and never waits for the device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastssl.engine.multi_view import MultiViewTransform
from fastssl.engine.schedule import Schedule
from fastssl.engine.step_inputs import StepInputs
from fastssl.objectives.base import GLOBAL, AugmentationTargets, ForwardOutputs
from fastssl.objectives.objective import Objective
from fastssl.optim.optimizer import LossScaler, Optimizer
from fastssl.runtime import hardware, torch_internals
from fastssl.runtime.cuda_graph import CudaGraphRunner
from fastssl.runtime.gradient_reducer import BucketedAllReduce
from fastssl.runtime.lockstep import run_in_lockstep
from fastssl.runtime.stage_timer import StageTimer
from fastssl.runtime.streams import run_on_streams
from fastssl_pipelines.views.renderer import Batch


class StepOutput(NamedTuple):
    """Its tensors are valid until the next step."""

    losses: dict[str, Tensor]
    """`loss`, and its parts if it has several, over the global batch."""
    features: Tensor
    """The backbone's output [N, D] for view 0, which is monitored for collapse."""


class TrainStep:
    """Renders the views, runs the networks and the losses, and updates the student and its EMA teachers.

    Args:
        pixel_buffer_bytes: The size of the largest batch, if batches must be copied to the device. Otherwise 0.
        use_cuda_graph: Whether to capture `run_on_device` once for each view size, and replay it.
        gradient_reducer: All-reduces gradients during the backward pass, instead of after it.
        inputs: The additional tensors that the loss terms require.
    """

    def __init__(
        self,
        objective: Objective,
        transform: MultiViewTransform,
        optimizer: Optimizer,
        schedule: Schedule,
        seed: int,
        pixel_buffer_bytes: int = 0,
        use_cuda_graph: bool = False,
        gradient_reducer: BucketedAllReduce | None = None,
        inputs: StepInputs | None = None,
    ) -> None:
        self.objective = objective
        self.transform = transform
        self.optimizer = optimizer
        self.schedule = schedule
        self.seed = seed
        self.uses_cuda_graph = use_cuda_graph
        self.gradient_reducer = gradient_reducer
        self.inputs = inputs
        self.device = objective.device
        self.loss_scaler = LossScaler(self.device) if objective.dtype == torch.float16 else None
        self.static_pixel_buffer = torch.empty(pixel_buffer_bytes, dtype=torch.uint8, device=self.device)
        self.captured_view_size: int | None = None
        self.step_function: Callable[[], StepOutput] = self.run_on_device
        self.stage_timer: StageTimer | None = None

    def __call__(self, step_index: int, batches: Iterator[Batch]) -> StepOutput:
        with self._time_stage("load", on_host=True):
            batch = next(batches)
        with self._time_stage("plan", on_host=True):
            self.copy_inputs(step_index, batch)
        if self.uses_cuda_graph and self.captured_view_size != self.schedule.get_view_size(step_index):
            self.captured_view_size = self.schedule.get_view_size(step_index)
            self.step_function = CudaGraphRunner(self.run_on_device)
        return self.step_function()

    def copy_inputs(self, step_index: int, batch: Batch) -> None:
        """Write everything that changes between steps to the static tensors that `run_on_device` reads."""
        self._copy_batch(step_index, batch)
        self.optimizer.lr.fill_(self.schedule.get_lr(step_index))
        for teacher in self.objective.teachers.values():
            teacher.prepare_step(step_index, self.schedule.get_cosine_factor(step_index), batch.indices)
        self.objective.prepare_terms(
            dict(self.objective.terms.items()), self.seed, step_index, self.schedule.step_count
        )

    def _copy_batch(self, step_index: int, batch: Batch) -> None:
        sample_offset = self.objective.distributed.rank * len(batch.descriptors)
        view_size = self.schedule.get_view_size(step_index)
        self.transform.sample_params(self.seed, step_index, batch.descriptors, view_size, sample_offset)
        self.pixels = batch.pixels
        if len(self.static_pixel_buffer):
            self.pixels = self.static_pixel_buffer
            self.pixels[: len(batch.pixels)].copy_(batch.pixels, non_blocking=True)
        if self.inputs:
            self.inputs.copy_batch(batch.indices)

    def run_on_device(self) -> StepOutput:
        with self._time_stage("render"):
            images, augmentation = self.transform.render(self.pixels)
        outputs = self.forward(images, augmentation)
        with self._time_stage("terms"):
            losses = self.objective(outputs)
        with self._time_stage("backward"):
            losses = self._run_backward(losses)
            if self.loss_scaler:
                self.loss_scaler.unscale_gradients(self.optimizer.grads, self.optimizer.lr)
        with self._time_stage("optimiser"):
            self.optimizer.step()
        with self._time_stage("ema"):
            self.objective.update_teachers()
        return StepOutput(losses, outputs.student[GLOBAL].features[0].detach())

    def forward(self, images: dict[str, Tensor], augmentation: AugmentationTargets) -> ForwardOutputs:
        """Encode each group's `images` [views, N, C, S, S]. The networks run on parallel streams, unless timed."""
        teachers = self.objective.teachers
        student_task = partial(self.objective.encode_views, images)
        tasks = {name: teacher.get_forward_tasks(images) for name, teacher in teachers.items()}
        teacher_tasks = list(chain.from_iterable(tasks.values()))
        if self.stage_timer:
            with self._time_stage("student"):
                student_outputs = student_task()
            with self._time_stage("teachers"):
                teacher_outputs = [task() for task in teacher_tasks]
        else:
            run_tasks = (
                run_in_lockstep if any(teacher.uses_lockstep for teacher in teachers.values()) else run_on_streams
            )
            student_outputs, *teacher_outputs = run_tasks(self.device, [student_task, *teacher_tasks])
        remaining = iter(teacher_outputs)
        targets = {name: teachers[name].compute_targets(list(islice(remaining, len(tasks[name])))) for name in teachers}
        inputs = self.inputs.collect_tensors(self.transform) if self.inputs else {}
        return ForwardOutputs(student_outputs, targets, augmentation, inputs)

    def _run_backward(self, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Leave the global batch's gradients on the parameters, and return its losses."""
        self.optimizer.zero_grad()
        (losses["loss"] * self.loss_scaler.scale if self.loss_scaler else losses["loss"]).backward()
        values = torch.stack(list(losses.values())).detach()
        if self.gradient_reducer:
            self.gradient_reducer.finish_reduction()
        self.objective.distributed.all_reduce_mean([values, *([] if self.gradient_reducer else self.optimizer.grads)])
        return dict(zip(losses, values, strict=True))

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """On exit, restore the objective's buffers and torch's generators, which a forward pass changes."""
        buffers = {name: buffer.clone() for name, buffer in self.objective.named_buffers()}
        rng_state = hardware.get_rng_state(self.device)
        yield
        with torch.no_grad():
            for name, buffer in self.objective.named_buffers():
                buffer.copy_(buffers[name])
        hardware.set_rng_state(rng_state, self.device)

    def run_memory_check(self, step_index: int, batch: Batch) -> None:
        """Run the forward and backward passes of a step, and restore all the state that they change."""
        with self.preserve_state():
            self.copy_inputs(step_index, batch)
            self._run_backward(self.objective(self.forward(*self.transform.render(self.pixels))))
            self.optimizer.zero_grad()

    def compute_trial_outputs(self, batch: Batch) -> ForwardOutputs:
        """Run the networks of step 0 without storing activations. Frozen teachers are not run, and yield zeros."""
        self._copy_batch(0, batch)
        with torch.no_grad():
            outputs = self.forward(*self.transform.render(self.pixels))
        student = torch_internals.map_tensors(lambda tensor: tensor.detach().requires_grad_(), outputs.student)
        return outputs._replace(student=student)

    def _time_stage(self, name: str, on_host: bool = False) -> AbstractContextManager[None]:
        return self.stage_timer.time_stage(name, on_host) if self.stage_timer else nullcontext()

    def start_timing(self) -> StageTimer:
        """Time each stage of all later steps. They run without a CUDA graph, whose memory is released."""
        self.uses_cuda_graph = False
        self.step_function = self.run_on_device
        self.optimizer.zero_grad()
        self.stage_timer = StageTimer(self.device)
        return self.stage_timer

    def state_dict(self) -> dict[str, Any]:
        return {
            "objective": self.objective.state_dict(),
            "teachers": {name: teacher.state_dict() for name, teacher in self.objective.teachers.items()},
            "optimiser": self.optimizer.state_dict(),
            "loss_scale": self.loss_scaler.scale if self.loss_scaler else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.objective.check_custom_state(state["objective"])
        self.objective.load_state_dict(state["objective"])
        for name, teacher in self.objective.teachers.items():
            teacher.load_state_dict(state["teachers"][name])
        if self.objective.weight_cache:
            self.objective.weight_cache.refresh_rows()
        self.optimizer.load_state_dict(state["optimiser"])
        if self.loss_scaler and state["loss_scale"] is not None:
            self.loss_scaler.scale.copy_(state["loss_scale"])
