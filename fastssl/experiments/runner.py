"""`fastssl reproduce`: train and evaluate the missing runs of a table, then summarise it."""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from fastssl.config.errors import is_out_of_memory
from fastssl.config.recipes import BASE_RECIPE
from fastssl.config.train_config import TrainConfig
from fastssl.evaluation.evaluator import Evaluator
from fastssl.experiments.grid import ExperimentGrid
from fastssl.experiments.planner import CellPlan, Planner, hash_json
from fastssl.experiments.summary import ExperimentSummary, check_outputs, estimate_costs, write_summary
from fastssl.models import weights
from fastssl.runs.datasets import open_run_splits
from fastssl.runs.run_directory import RunDirectory, write_text_atomically
from fastssl.runtime import hardware
from fastssl.runtime.distributed import is_distributed_launch
from fastssl.training.train import train
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls


def _evaluate_initial_weights(evaluator: Evaluator, run: RunDirectory) -> dict[str, Any]:
    """Cache the scores on disk, because cells with the same seed and backbone share their initial weights."""
    spec = run.load_spec()
    key = [
        weights.hash_weights(weights.load_weights(run.initial_weights_path)),
        spec.model_dump(include={"backbone", "data_hash", "mean", "std"}),
        spec.config.to_options(include={"size", "validation", "classes"}),
        [evaluator.probe, str(hardware.resolve_dtype(evaluator.precision, evaluator.device))],
    ]
    path = run.path.with_name(f"start-{hash_json(key)}.json")
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            write_text_atomically(path, json.dumps(evaluator.evaluate_initial_weights(run)) + "\n")
    return json.loads(path.read_text())


def _train_and_evaluate(run: RunDirectory, config: TrainConfig) -> None:
    gc.collect()  # reference cycles in traced networks keep the previous run's memory allocated
    train(BASE_RECIPE, run.path, **config.to_options())
    system = config.system
    evaluator = Evaluator(open_run_splits(run.load_spec()), system.device, system.precision, system.probe)
    scores, predictions = evaluator.evaluate_model(run.path)
    assert predictions  # without `use_masks`, the evaluator requires labels
    scores |= _evaluate_initial_weights(evaluator, run)
    evaluator.save_scores(run, scores | evaluator.evaluate_teachers(run), predictions)
    with atomic_write(run.get_result_path(system.probe)) as staged_path:
        np.savez_compressed(staged_path, true=predictions.targets, predicted=predictions.by_probe["linear"], **scores)


def _describe_failure(error: BaseException) -> str | None:
    """Return the reason for an error that affects only one run, or None if it must abort the table."""
    if isinstance(error, SystemExit):  # raised by --devices; the exit codes of signals start at 128
        return "a worker process failed, as logged above" if error.code in (1, 2) else None
    if is_out_of_memory(error):
        return "out of memory: split the batch with --devices, or select the cell with --cells and lower --batch-size"
    return str(error) if isinstance(error, UsageError) else None


def _run_plans(plans: list[CellPlan]) -> list[str]:
    """Run each unfinished run that no other process has locked. Return a message for each one that failed."""
    jobs = [(plan, seed, run) for plan in plans for seed, run in plan.runs_by_seed.items()]
    # Interleave the seeds, so that an interrupted table has a result in every cell.
    jobs.sort(key=lambda job: job[1] - job[0].config.schedule.seed)
    failures: dict[Path, str] = {}
    for job_number, (plan, seed, run) in enumerate(jobs, 1):
        name = f"{plan.cell}, seed {seed}"
        try:
            with FileLock(run.path.with_name(f".{run.path.name}.lock"), blocking=False):
                if not run.get_result_path(plan.config.system.probe).exists() and run.path not in failures:
                    logger.info(f"Run {job_number} of {len(jobs)}: {name}")
                    _train_and_evaluate(run, plan.config.replace(seed=seed))
        except Timeout:
            logger.info(f"Skipping {name}: another process holds its lock")
        except (Exception, SystemExit) as error:
            if not (reason := _describe_failure(error)):
                raise
            failures[run.path] = f"{name}: {reason}"
            logger.warning(f"Failed: {failures[run.path]}")
    return list(failures.values())


@accept_urls()
def reproduce(
    table: str | Path,
    cells: str | Sequence[str] = "*",
    seeds: int | None = None,
    equal_compute: bool = False,
    dry_run: bool = False,
    recipe: str | Path | None = None,
    out: str | Path = "reproduced",
    overwrite: bool = False,
    **options: Any,
) -> ExperimentSummary:
    """Train and evaluate the cells of a table. The result prints as Markdown, and has the CSV file's `rows`.

    Args:
        table: The name of a built-in table, or a TOML file.
        cells: Glob patterns that select rows, columns or ROW/COLUMN.
        seeds: The number of runs for each cell. Default: the table's.
        equal_compute: Give each cell as many forward passes as its baseline.
        dry_run: List the runs and their cost without training.
        recipe: A recipe that replaces the table's.
        out: The output directory for runs, tables and plots.
        overwrite: Replace existing files that `reproduce` did not write.
        **options: Options of `train`, which override the table.
    """
    if is_distributed_launch():
        raise UsageError("reproduce launches its own processes: run it without torchrun, and pass --devices")
    if seeds is not None and not 1 <= seeds <= 1000:
        raise UsageError(f"--seeds cannot be {seeds}: expected 1 to 1,000")
    grid = ExperimentGrid(table, recipe, options)
    selected_cells = grid.select_cells([cells] if isinstance(cells, str) else cells)
    planner = Planner(grid, Path(out).expanduser(), seeds or grid.spec.seeds, equal_compute, allow_download=not dry_run)
    plans = [planner.plan_cell(cell) for cell in grid.add_baselines(selected_cells)]
    selected_plans = [plan for plan in plans if plan.cell in selected_cells]
    if dry_run:
        return estimate_costs(planner, selected_plans)
    check_outputs(planner, plans, overwrite)
    (planner.output_directory / "runs").mkdir(parents=True, exist_ok=True)
    failures = _run_plans(selected_plans)
    with FileLock(planner.output_directory / ".tables.lock"):
        summary = write_summary(planner, plans)
    if failures:
        raise UsageError(
            f"{len(failures)} of {len(selected_plans) * planner.seed_count} runs failed, and {summary.files[0]} "
            f"has the other results. The first failure was {failures[0]}"
        )
    return summary
