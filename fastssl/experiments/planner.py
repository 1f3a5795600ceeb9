"""Plan the runs of each cell: their step count, their directories and their cost."""

import json
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastssl.config.schema import BackboneConfig, DataConfig, SystemConfig
from fastssl.config.train_config import ResolvedConfig, TrainConfig
from fastssl.engine.schedule import Schedule
from fastssl.experiments.grid import Cell, ExperimentGrid
from fastssl.inference.encoders import load_encoder
from fastssl.models import backbones, weights
from fastssl.objectives.objective import estimate_forward_pass_cost
from fastssl.runs.datasets import open_training_dataset, split_dataset
from fastssl.runs.initialization import apply_pretrained_size, resolve_architecture
from fastssl.runs.model_loader import open_model
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.scores import read_protocol
from fastssl_pipelines.preparation.prepare import needs_download, resolve_source_name
from fastssl_pipelines.sources.read_options import ReadOptions
from fastssl_pipelines.sources.registry import KNOWN_DATASETS
from fastssl_pipelines.utils.cache_paths import compute_short_hash
from fastssl_pipelines.utils.errors import UsageError

# Options that change how a run executes, but not its results.
EXECUTION_OPTIONS = SystemConfig.model_fields.keys() - {"eval_every", "probe", "batch_norm", "precision"}


def hash_json(value: Any) -> str:
    return compute_short_hash(json.dumps(value, sort_keys=True))


class DatasetStats(NamedTuple):
    image_count: int
    image_size: int
    content_hash: str
    is_complete: bool  # False for a partial copy of a known data set


@dataclass(frozen=True)
class CellPlan:
    """The runs of one cell. `config` is that of the first seed, and the costs are those of one run."""

    cell: Cell
    config: TrainConfig
    dataset_stats: DatasetStats
    runs_by_seed: dict[int, RunDirectory]

    @property
    def finished_runs(self) -> list[RunDirectory]:
        return [run for run in self.runs_by_seed.values() if run.get_result_path(self.config.system.probe).exists()]

    def load_results(self, key: str) -> list[np.ndarray]:
        """Return the array `key` from the result file of each finished run."""
        arrays = []
        for run in self.finished_runs:
            with np.load(run.get_result_path(self.config.system.probe)) as result:
                arrays.append(result[key])
        return arrays

    def read_protocol_fields(self) -> dict[str, Any]:
        """Return the `protocol` and the count of evaluated `images`, which all seeds share. None before a run ends."""
        if not self.finished_runs:
            return {"protocol": None, "images": None}
        with np.load(self.finished_runs[0].get_result_path(self.config.system.probe)) as result:
            return {"protocol": read_protocol(result), "images": len(result["true"])}

    @cached_property
    def resolved_config(self) -> ResolvedConfig:
        stats, patch_size = self.dataset_stats, backbones.get_patch_size(resolve_architecture(self.config.model))
        config = apply_pretrained_size(self.config)
        return config.resolve_defaults(stats.image_size, patch_size).fit_batch_size(stats.image_count)

    @cached_property
    def step_count(self) -> int:
        return Schedule(self.resolved_config, self.dataset_stats.image_count).step_count

    @property
    def epochs(self) -> float:
        return self.step_count / (self.dataset_stats.image_count // self.resolved_config.schedule.batch_size)

    @property
    def forward_passes(self) -> float:
        """The training cost, in forward passes of a full-size view."""
        return self.step_count * self.resolved_config.schedule.batch_size * estimate_forward_pass_cost(self.config)

    @property
    def flops(self) -> float:
        """The training FLOPs in the backbone."""
        model, image_size = self.config.model, self.resolved_config.views.size
        return self.forward_passes * _count_forward_flops(model, image_size)


@cache
def _count_forward_flops(config: BackboneConfig, image_size: int) -> int:
    architecture = resolve_architecture(config)
    small_stem = backbones.has_small_stem(config, architecture, image_size)
    model = backbones.build_backbone(
        backbones.make_backbone_spec(architecture, image_size, {image_size}, small_stem)
    ).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, image_size, image_size))
    return counter.get_total_flops()


@dataclass
class Planner:
    grid: ExperimentGrid
    output_directory: Path
    seed_count: int
    equal_compute: bool
    allow_download: bool

    def __post_init__(self) -> None:
        self._get_dataset_stats = cache(self._load_dataset_stats)
        self._hash_teacher = cache(lambda name, size: load_encoder(name, max_size=size).compute_hash())
        self._hash_init = cache(lambda init: weights.hash_weights(open_model(init).read_checkpoint().tensors))

    def get_output_path(self, suffix: str) -> Path:
        return self.output_directory / f"{self.grid.name}{suffix}"

    def _load_dataset_stats(self, config: DataConfig, image_size: int | None, init: str | None) -> DatasetStats:
        known = KNOWN_DATASETS.get(config.data_name)
        if known and not self.allow_download and needs_download(config.data_name):
            class_fraction = len(config.classes) / known.class_count if config.classes else 1
            image_count = max(2, round(known.train_count * class_fraction) - config.validation)
            return DatasetStats(image_count, known.image_size, "", True)
        dataset = open_training_dataset(config, image_size, init)
        splits, manifest = split_dataset(dataset, config), dataset.manifest
        if not splits.can_evaluate:
            raise UsageError(f"--data {config.data_name} has no labels: reproduce needs labels to measure accuracy")
        is_complete = not known or manifest.splits["train"].images == known.train_count
        return DatasetStats(splits.train.image_count, manifest.stored_shorter_edge, manifest.identity, is_complete)

    def _make_run_name(self, cell: Cell, config: TrainConfig, stats: DatasetStats) -> str:
        """Hash everything that determines the results, so that tables share identical runs and never reuse others."""
        excluded = {"data", "seed", "dense_weight", *ReadOptions._fields, *EXECUTION_OPTIONS}
        if not config.system.eval_every:
            excluded.add("probe")
        if self.grid.get_init_defaults(cell).get("size") == min(stats.image_size, config.views.max_size):
            excluded.add("size")  # --init records the size that the data implies anyway
        options = config.to_options(exclude_defaults=True, exclude=excluded)
        if config.has_dense_loss:
            options["dense_weight"] = config.dense.dense_weight
        if config.model.init and config.model.init != "pretrained":
            options["init"] = self._hash_init(config.model.init)
        if teachers := config.distillation.teacher:
            options["teacher"] = [self._hash_teacher(name, config.distillation.teacher_size) for name in teachers]
        prefix = f"{config.objective.method}-{Path(resolve_source_name(config.dataset.sources[0])).name[:40]}"
        return re.sub(r"[\W_]+", "-", prefix) + f"-{hash_json([stats.content_hash, options])}"

    def _build_plan(self, cell: Cell, **overrides: Any) -> CellPlan:
        config = self.grid.resolve_cell(cell).replace(**overrides)
        if config.schedule.minutes and not config.schedule.max_steps:
            raise UsageError(f"--minutes {config.schedule.minutes:g} makes results depend on the machine: use --budget")
        stats = self._get_dataset_stats(config.dataset, config.views.size, config.model.init)
        name = self._make_run_name(cell, config, stats)
        seeds = range(config.schedule.seed, config.schedule.seed + self.seed_count)
        runs = {seed: RunDirectory(self.output_directory / "runs" / f"{name}-seed{seed}") for seed in seeds}
        return CellPlan(cell, config, stats, runs)

    def plan_cell(self, cell: Cell) -> CellPlan:
        """Plan `cell`, matching its baseline in compute if that is requested, or in epochs under a --budget."""
        plan, baseline = self._build_plan(cell), self._build_plan(self.grid.get_baseline(cell))
        schedule = plan.config.schedule
        if self.equal_compute or self.grid.spec.columns[cell.column].equal_compute:
            steps = max(1, round(plan.step_count * baseline.forward_passes / plan.forward_passes))
        elif schedule.budget and schedule.budget == baseline.config.schedule.budget and not schedule.max_steps:
            # A budget gives all cells equal compute, but the papers compare at equal epochs.
            steps = max(1, round(plan.step_count * baseline.epochs / plan.epochs))
        else:
            return plan
        return plan if steps == plan.step_count else self._build_plan(cell, max_steps=steps)

    def classify_setup(self, plan: CellPlan) -> str:
        """Compare `plan` with the table's definition. Return "as written", "scaled down" or "changed"."""
        requested, reference = self.grid.resolve_cell(plan.cell), self.grid.resolve_reference(plan.cell)
        stats, ignored = plan.dataset_stats, {"seed", "eval_every", *EXECUTION_OPTIONS}
        if not stats.is_complete:
            return "scaled down"
        has_same_options = requested.to_options(exclude=ignored) == reference.to_options(exclude=ignored)
        if has_same_options and not (self.equal_compute and plan.config != requested):
            return "as written"
        if (known := KNOWN_DATASETS.get(reference.dataset.data_name)) and not reference.dataset.classes:
            stats = stats._replace(image_count=known.train_count, image_size=known.image_size)
        return "scaled down" if plan.flops < replace(plan, config=reference, dataset_stats=stats).flops else "changed"
