"""The length of a run, and the learning rate and view size at each of its steps."""

import math

from fastssl.config.train_config import ResolvedConfig
from fastssl.objectives.objective import estimate_forward_pass_cost

COST_EXPONENT = 1.3  # step time grows as the view size to this power: 6.85 ms at 16 px and 17.0 at 32 on an H100
LARS_BASE_BATCH_SIZE = 256  # LARS's learning rate is for this batch size, and scales with it, as in BYOL
MIN_STEPS_PER_WARMUP_STEP = 10
SUPERVISED_FULL_LR_STEPS = 80  # a shorter run has too few steps to recover from the full learning rate


def _count_steps(config: ResolvedConfig, steps_per_epoch: int) -> int:
    schedule = config.schedule
    if schedule.max_steps:
        return schedule.max_steps
    if schedule.budget:
        return math.ceil(schedule.budget * 1e6 / (estimate_forward_pass_cost(config) * schedule.batch_size))
    return max(schedule.epochs * steps_per_epoch, schedule.min_steps)


def _compute_cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class Schedule:
    """In its methods, `step` is a zero-based index."""

    def __init__(self, config: ResolvedConfig, image_count: int, patch_size: int = 1, step_count: int = 0) -> None:
        """`step_count` is the length that a `RunSpec` recorded. By default, it follows from `config`."""
        schedule, optimizer = config.schedule, config.optimizer
        self.steps_per_epoch = image_count // schedule.batch_size
        self.step_count = step_count or _count_steps(config, self.steps_per_epoch)
        max_warmup_step_count = self.step_count // MIN_STEPS_PER_WARMUP_STEP
        self.warmup_step_count = min(round(schedule.warmup_epochs * self.steps_per_epoch), max_warmup_step_count)
        self.view_sizes = config.views.get_view_sizes(patch_size)
        self.is_linear = schedule.schedule == "linear"
        self.peak_lr = optimizer.lr * (
            schedule.batch_size / LARS_BASE_BATCH_SIZE if optimizer.optimiser == "lars" else 1
        )
        if optimizer.lr_steps and self.step_count > optimizer.lr_steps:
            self.peak_lr *= math.sqrt(optimizer.lr_steps / self.step_count)
        if config.objective.method_spec.is_supervised:
            self.peak_lr *= min(1, self.step_count / SUPERVISED_FULL_LR_STEPS)

    def get_lr(self, step: int) -> float:
        if step < self.warmup_step_count:
            return self.peak_lr * (step + 1) / self.warmup_step_count
        progress = (step - self.warmup_step_count) / (self.step_count - self.warmup_step_count)
        return self.peak_lr * (1 - progress if self.is_linear else _compute_cosine_decay(progress))

    def get_view_size(self, step: int) -> int:
        return self.view_sizes[min(step, self.step_count - 1) * len(self.view_sizes) // self.step_count]

    def get_step_by_view_size(self) -> dict[int, int]:
        """Return one step for each view size that the run reaches."""
        phase_count = len(self.view_sizes)
        first_steps = (-(-phase * self.step_count // phase_count) for phase in range(phase_count))
        return {self.get_view_size(step): step for step in first_steps}

    def get_cosine_factor(self, step: int) -> float:
        """Return the factor on the EMA teachers' update rate, which falls from 1 to 0."""
        return _compute_cosine_decay(step / self.step_count)

    def estimate_remaining_work(self, step: int) -> float:
        """Return a value that is proportional to the time from `step` to the end."""
        phase_length = self.step_count / len(self.view_sizes)
        return sum(
            min(phase_length, max(0, (phase + 1) * phase_length - step)) * view_size**COST_EXPONENT
            for phase, view_size in enumerate(self.view_sizes)
        )
