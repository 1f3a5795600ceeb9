"""Records a run's metrics, evaluates it periodically, and detects divergence and collapse."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from fastssl.config.cpu_defaults import CPU_RECIPE
from fastssl.engine.loggers import MetricsLogger
from fastssl.engine.progress import ProgressDisplay
from fastssl.engine.step import StepOutput, TrainStep
from fastssl.evaluation.online import OnlineEvaluator
from fastssl.evaluation.protocol import EvaluationFeatures, EvaluationSplit
from fastssl.inference.extractor import FeatureExtractor, compute_effective_rank
from fastssl.objectives.objective import estimate_forward_pass_cost
from fastssl.runs.datasets import DatasetSplits
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec
from fastssl.runtime.cuda_graph import WARMUP_CALLS
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import is_progress_enabled, logger
from fastssl_pipelines.views.renderer import Batch

ONLINE_EVALUATION_FRACTION = 0.02  # of the training time
RANK_SAMPLE_COUNT = 256  # rows of a batch whose effective rank is logged
COLLAPSED_RANK = 2


class NonFiniteLossError(UsageError):
    @classmethod
    def from_step(cls, step: int) -> Self:
        return cls(
            f"the loss is not finite at step {step:,}, and no checkpoint has these weights: "
            "start a new run with a lower --lr or with --precision fp32"
        )


@dataclass(eq=False)
class Monitor:
    """In its methods, `step` is the number of completed steps."""

    spec: RunSpec
    step_runner: TrainStep
    data: DatasetSplits
    online_evaluator: OnlineEvaluator
    make_extractor: Callable[[], FeatureExtractor]
    run: RunDirectory
    metrics_logger: MetricsLogger

    @contextmanager
    def start(self, step: int, elapsed_seconds: float) -> Iterator[None]:
        """Show the progress inside this context. `step` and `elapsed_seconds` are 0 unless the run resumes."""
        config, self.schedule = self.spec.config, self.step_runner.schedule
        self.row_step, self.row_time, self.data_wait_seconds = step, time.monotonic(), 0.0
        self.start_time = self.row_time - elapsed_seconds
        # Steps up to this one compile and capture, so the throughput excludes them.
        self.warmup_step = min(self.spec.step_count, step + 1 + (WARMUP_CALLS + 1) * self.step_runner.uses_cuda_graph)
        # The first online evaluation is not timed yet, so assume that it costs two forward passes for each image.
        steps_per_evaluation = self.online_evaluator.image_count * 2 / config.schedule.batch_size
        steps_per_evaluation /= estimate_forward_pass_cost(config) * ONLINE_EVALUATION_FRACTION
        self.evaluation_step, self.evaluation_time = step + math.ceil(steps_per_evaluation), 0.0
        self.has_collapsed = False
        self.rank_status = self.knn_status = ""
        suggests_cpu_recipe = self.step_runner.device.type == "cpu" and self.spec.recipe != CPU_RECIPE
        shorter_run_flags = (
            "--minutes N, or --recipe cpu" if suggests_cpu_recipe and not self.spec.task else "--minutes N"
        )
        self.progress = ProgressDisplay(self.schedule, config.schedule.batch_size, step, shorter_run_flags)
        self.progress.bar.start()
        try:
            yield
        finally:
            if is_progress_enabled():
                self.progress.bar.stop()

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def time_batches(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield `batches`, and accumulate the time spent waiting for them."""
        request_time = time.monotonic()
        for batch in batches:
            self.data_wait_seconds += time.monotonic() - request_time
            yield batch
            request_time = time.monotonic()

    def record_step(self, step: int, output: StepOutput) -> None:
        """Call after each step. It synchronizes with the device only to log a row or to refresh the progress line."""
        system, last_step = self.spec.config.system, self.spec.step_count
        is_main_process = self.step_runner.objective.distributed.is_main_process
        should_evaluate = bool(system.eval_every and step % (system.eval_every * self.schedule.steps_per_epoch) == 0)
        first_timed_step = min(self.warmup_step + 2, last_step)
        if should_evaluate or step % system.log_every == 0 or step in (self.warmup_step, first_timed_step, last_step):
            if not math.isfinite(output.losses["loss"].item()):
                raise NonFiniteLossError.from_step(step)
            end_time, features = time.monotonic(), self._extract_evaluation_features() if should_evaluate else None
            if is_main_process:
                self._log_row(step, output, end_time, features)
        if step == self.warmup_step < last_step:
            self.progress.reset_throughput(step)
        if is_main_process and step >= first_timed_step and self.progress.is_refresh_due(step):
            loss = output.losses["loss"].item()
            self.progress.refresh_line(step, f"loss {loss:.3f}  {self.knn_status or self.rank_status}")

    def _extract_evaluation_features(self) -> EvaluationFeatures:
        """All ranks must call this."""
        extractor = self.make_extractor().distribute_batches(self.step_runner.objective.distributed)
        return EvaluationSplit.from_dataset(*self.data, can_pool=self.spec.task is None).extract_features(extractor)

    def _log_row(self, step: int, output: StepOutput, now: float, features: EvaluationFeatures | None) -> None:
        row = {
            "step": step,
            "epoch": step / self.schedule.steps_per_epoch,
            "seconds": now - self.start_time,
            **{name: loss.item() for name, loss in output.losses.items()},
            "lr": self.schedule.get_lr(step - 1),
            "images_per_s": (step - self.row_step) * self.spec.config.schedule.batch_size / (now - self.row_time),
            "data_wait": self.data_wait_seconds / (now - self.row_time),
            "rank": compute_effective_rank(output.features[:RANK_SAMPLE_COUNT]),
        }
        self.row_step, self.row_time, self.data_wait_seconds = step, now, 0.0  # the next row's time includes the rest
        self.rank_status = f"batch rank {row['rank']:.0f}"
        if features:
            row |= features.predict(self.run.load_spec().config.system.probe).accuracies  # the same after a resume
            self.knn_status = f"kNN {row['knn']:.1f}% at step {step:,}"
        elif self.evaluation_step <= step < self.spec.step_count and self.evaluation_time <= now:
            metrics = self.online_evaluator.evaluate(self.make_extractor()).metrics
            row |= {f"sample_{name}": value for name, value in metrics.items()}
            self.evaluation_time = now + (time.monotonic() - now) / ONLINE_EVALUATION_FRACTION
            if "knn" in metrics:
                self.knn_status = f"sample kNN {metrics['knn']:.1f}% at step {step:,}"
        if row["rank"] < COLLAPSED_RANK < len(output.features) / 2 and not self.has_collapsed:
            self.has_collapsed = True
            logger.warning(
                f"The features have collapsed (effective rank {row['rank']:.1f}): try a lower --lr, a higher --tau, "
                "or another --method"
            )
        self.run.append_metrics(row)
        self.metrics_logger.log_metrics(row)
