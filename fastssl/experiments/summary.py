"""Summarise a table: its cost for --dry-run, or its results as Markdown, CSV and plots."""

import csv
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from fastssl.config.errors import format_flag
from fastssl.experiments.planner import EXECUTION_OPTIONS, CellPlan, Planner
from fastssl.reports import plots
from fastssl.runs.run_directory import write_text_atomically
from fastssl.runs.scores import describe_scored_images
from fastssl_pipelines.utils.atomic import atomic_write
from fastssl_pipelines.utils.outputs import check_replaceable, make_provenance_tag
from fastssl_pipelines.utils.terminal import escape_unprintable, logger
from fastssl_pipelines.views.warp_config import AFFINE_NAMES, MATRIX_NAMES

CONFIDENCE_LEVEL = 0.99
CSV_HEADER = "cell,setup,epochs,million_passes,"  # CSV has no metadata, so its header serves as the provenance tag
ResultRow = dict[str, Any]
# The title and format spec of each key of a row. A table shows the columns that its rows have.
COLUMNS = {
    "seed": ("Seed", ""),
    "seeds": ("Seeds", ""),
    "steps": ("Steps", ","),
    "epochs": ("Epochs", ".4g"),
    "million_passes": ("Passes (M)", ",.2f"),
    "pflop": ("PFLOP", ",.3f"),
    "state": ("State", ""),
    "start_linear": ("Initial", ".2f"),
    "knn": ("kNN", ".2f"),
    "linear": ("Linear", ".2f"),
    "interval": ("± 99%", ".2f"),
    "paper": ("Paper", ".2f"),
    "baseline": ("Baseline", ""),
    "gain": ("Gain", "+.2f"),
    "paper_gain": ("Paper's gain", "+.2f"),
    "p": ("Welch p", ".2g"),
    "setup": ("Setup", ""),
}


class ExperimentSummary(NamedTuple):
    markdown: str
    rows: list[ResultRow]
    files: list[Path]

    def __str__(self) -> str:
        return self.markdown


def compute_interval_half_width(values: Sequence[float]) -> float | None:
    """Return half the width of Student's t interval for the mean, or None for fewer than two values."""
    if len(values) < 2:
        return None
    return float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, len(values) - 1) * stats.sem(values))


def compute_welch_p_value(values: Sequence[float], baseline: Sequence[float]) -> float | None:
    """Return the two-sided p-value of Welch's t-test, or None if the variance is undefined or zero."""
    if min(len(values), len(baseline)) < 2 or np.ptp(values) + np.ptp(baseline) == 0:
        return None
    moments = [value for group in (values, baseline) for value in (np.mean(group), np.std(group, ddof=1), len(group))]
    return float(stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue)


def _format_table(rows: list[ResultRow], column_formats: dict[str, tuple[str, str]] = COLUMNS) -> str:
    """Return an aligned Markdown table without its empty columns."""
    columns = [
        [title, *("" if row.get(key) is None else format(row[key], format_spec) for row in rows)]
        for key, (title, format_spec) in ({"cell": ("Cell", "")} | column_formats).items()
    ]
    columns = [column for column in columns if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [list(map(str.ljust, line, widths)) for line in zip(*columns, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_overrides(planner: Planner) -> str:
    """Return the command-line arguments that change the table's results."""
    grid = planner.grid
    arguments = ["--equal-compute"] if planner.equal_compute else []
    recipe = {"recipe": grid.recipe} if grid.recipe != grid.default_recipe else {}
    for name, value in (recipe | grid.overrides).items():
        if name not in EXECUTION_OPTIONS:
            values = [] if isinstance(value, bool) else value if isinstance(value, list | tuple) else [value]
            arguments += [format_flag(f"no_{name}" if value is False else name), *map(str, values)]
    return shlex.join(arguments)


def _format_page(planner: Planner, rows: list[ResultRow], *body: str) -> str:
    """Return the title, the deviations from the table's definition, and the paragraphs of `body`."""
    title = escape_unprintable(planner.grid.spec.title or planner.grid.name)
    paragraphs = ["# " + re.sub(r"([\\`*_<\[&])", r"\\\1", title)]
    if any(row["setup"] == "scaled down" for row in rows):
        paragraphs.append("**Scaled down.** Compare gains, not absolute accuracies, with the full-size experiment.")
    if overrides := _format_overrides(planner):
        paragraphs.append(f"Run with:\n\n    {escape_unprintable(overrides)}")
    return "\n\n".join([*paragraphs, *body]) + "\n"


def _describe_cell(planner: Planner, plan: CellPlan) -> ResultRow:
    length = {"epochs": round(plan.epochs, 3), "million_passes": round(plan.forward_passes / 1e6, 6)}
    return {"cell": str(plan.cell), "setup": planner.classify_setup(plan), **length}


def estimate_costs(planner: Planner, plans: list[CellPlan]) -> ExperimentSummary:
    """Return a row for each run, and the total cost of the unfinished ones."""
    rows: list[ResultRow] = []
    for plan in plans:
        cell_row = _describe_cell(planner, plan) | {"steps": plan.step_count, "pflop": plan.flops / 1e15}
        cell_row["evaluations"] = 1 + int(plan.epochs // (plan.config.system.eval_every or math.inf))
        finished_runs = plan.finished_runs
        for seed, run in plan.runs_by_seed.items():
            state = "finished" if run in finished_runs else "started" if run.spec_path.exists() else "pending"
            rows.append(cell_row | {"seed": seed, "state": state, "folder": run.path})
    remaining = {row["folder"]: row for row in rows if row["state"] != "finished"}.values()  # cells can share a run
    totals = {key: sum(row[key] for row in remaining) for key in ("million_passes", "pflop", "evaluations")}
    footer = (
        f"{len(remaining):,} runs remain: {totals['million_passes']:,.1f} million forward passes "
        f"({totals['pflop']:,.2f} PFLOP in the backbone) and {totals['evaluations']:,} evaluations."
    )
    return ExperimentSummary(_format_page(planner, rows, _format_table(rows), footer), rows, [])


def _summarize_accuracy(planner: Planner, plan: CellPlan, baseline: CellPlan) -> ResultRow:
    accuracies = list(map(float, plan.load_results("linear")))
    paper_accuracy = planner.grid.get_published_accuracy(plan.cell)
    row: ResultRow = {"seeds": len(accuracies)}
    for key in ("start_linear", "knn", "linear"):
        row[key] = round(float(np.mean(plan.load_results(key))), 4) if accuracies else None
    row |= {"interval": compute_interval_half_width(accuracies), "paper": paper_accuracy}
    row |= dict.fromkeys(("baseline", "gain", "paper_gain", "p"))
    if baseline.cell != plan.cell:
        baseline_accuracies = list(map(float, baseline.load_results("linear")))
        row |= {"baseline": baseline.cell.row, "p": compute_welch_p_value(accuracies, baseline_accuracies)}
        if accuracies and baseline_accuracies:
            row["gain"] = round(float(np.mean(accuracies) - np.mean(baseline_accuracies)), 4)
        if paper_accuracy and (paper_baseline := planner.grid.get_published_accuracy(baseline.cell)):
            row["paper_gain"] = round(paper_accuracy - paper_baseline, 4)
    run_names = " ".join(run.path.name for run in plan.finished_runs)
    return row | {"each_linear": " ".join(map(str, accuracies)), "runs": run_names} | plan.read_protocol_fields()


def _summarize_warp_errors(plan: CellPlan) -> ResultRow:
    geometry = plan.config.geometry
    if not (plan.finished_runs and geometry.warp_config) or geometry.geo_target == "invariant":
        return {}
    report_data = (run.load_report_data() for run in plan.finished_runs)
    errors = [plots.compute_normalized_mse(arrays["warp_true"], arrays["warp_guess"]) for arrays in report_data]
    names = geometry.warp_config.parameter_names
    return {f"error {name}": round(error, 4) for name, error in zip(names, np.mean(errors, 0).tolist(), strict=True)}


def _describe_protocols(rows: list[ResultRow]) -> str:
    """Name the protocol of each finished cell, or only the protocol if all cells share it."""
    cells_by_description = defaultdict(list)
    for row in rows:
        if row["protocol"]:
            cells_by_description[describe_scored_images(row)].append(row["cell"])
    if len(cells_by_description) == 1:
        return f" Evaluated on {next(iter(cells_by_description))}."
    return "".join(f"\n\n- {', '.join(cells)}: evaluated on {text}" for text, cells in cells_by_description.items())


def _format_warp_tables(rows: list[ResultRow]) -> list[str]:
    tables = []
    for names in (AFFINE_NAMES, MATRIX_NAMES):
        columns = {f"error {name}": (name, ".2f") for name in names}
        if matching_rows := [row for row in rows if columns.keys() & row]:
            tables.append(_format_table(matching_rows, columns))
    return tables and ["Held-out mean squared error of the geometry head, divided by the target's variance:", *tables]


def _load_accuracy_curves(plan: CellPlan) -> tuple[np.ndarray, np.ndarray]:
    """Return the epochs [E] that all seeds evaluated, from 0 to the last, and the linear accuracies [seeds, E]."""
    initial, final = plan.load_results("start_linear"), plan.load_results("linear")
    curves = []
    for index, run in enumerate(plan.finished_runs):
        metrics = run.read_metrics()
        intermediate = {row["epoch"]: row["linear"] for row in metrics if "linear" in row}
        curves.append({0: initial[index], **intermediate, metrics[-1]["epoch"]: final[index]})
    epochs = sorted(set.intersection(*map(set, curves)))
    return np.array(epochs), np.array([[curve[epoch] for epoch in epochs] for curve in curves])


def _format_figure_caption(plans: list[CellPlan]) -> str:
    descriptions = dict.fromkeys(describe_scored_images(plan.read_protocol_fields()) for plan in plans)
    return "Evaluated on " + "\nor ".join(descriptions)


def _plot_confusion(plan: CellPlan) -> Figure:
    targets, predictions = (np.concatenate(plan.load_results(key)) for key in ("true", "predicted"))
    figure = plots.plot_confusion_matrix(targets, predictions, plan.finished_runs[0].load_report_data()["classes"])
    title = f"{plan.cell}: linear probe, % of each true class, {len(plan.finished_runs)} seed(s)"
    figure.suptitle(f"{title}\n{_format_figure_caption([plan])}", fontsize="medium")
    return figure


def _plot_curves(plans: list[CellPlan], panel_axis: str) -> Figure:
    panels: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = defaultdict(dict)
    for plan in plans:
        line, panel = plan.cell if panel_axis == "columns" else plan.cell[::-1]
        panels[panel][line] = _load_accuracy_curves(plan)
    figure = plots.plot_accuracy_by_epoch(panels)
    figure.suptitle(_format_figure_caption(plans), fontsize="medium")
    return figure


def _plan_figures(planner: Planner, plans: list[CellPlan]) -> dict[Path, Callable[[], Figure]]:
    """Map the path of each figure to the function that plots it."""
    spec = planner.grid.spec
    figures = {f"confusion-{'-'.join(plan.cell)}": partial(_plot_confusion, plan) for plan in plans if spec.confusion}
    if curve_plans := [plan for plan in plans if plan.config.system.eval_every]:
        figures["curves"] = partial(_plot_curves, curve_plans, spec.panels)
    return {planner.get_output_path(f"-{name}.png"): plot_figure for name, plot_figure in figures.items()}


def check_outputs(planner: Planner, plans: list[CellPlan], overwrite: bool) -> None:
    """Raise UsageError if `write_summary` would replace a file that `reproduce` did not write."""
    check_replaceable(planner.get_output_path(".csv"), CSV_HEADER, overwrite)
    for path in (planner.get_output_path(".md"), *_plan_figures(planner, plans)):
        check_replaceable(path, make_provenance_tag("reproduce"), overwrite)


def write_summary(planner: Planner, plans: list[CellPlan]) -> ExperimentSummary:
    """Write the Markdown table, the CSV file and the plots of the finished runs."""
    plans_by_cell = {plan.cell: plan for plan in plans}
    rows = [
        _describe_cell(planner, plan)
        | _summarize_accuracy(planner, plan, plans_by_cell.get(planner.grid.get_baseline(plan.cell), plan))
        | _summarize_warp_errors(plan)
        for plan in plans
    ]
    caption = "Mean accuracy (%) after the last step. Initial is the linear probe on the initial weights."
    caption += _describe_protocols(rows)
    markdown = _format_page(planner, rows, caption, _format_table(rows), *_format_warp_tables(rows))
    figures = _plan_figures(planner, [plan for plan in plans if plan.finished_runs])
    for path, plot_figure in figures.items():
        with plots.use_plot_style(), atomic_write(path) as staged_path:
            plot_figure().savefig(staged_path, dpi=110, metadata={"Software": make_provenance_tag("reproduce")})
    markdown_path, csv_path = planner.get_output_path(".md"), planner.get_output_path(".csv")
    links = "".join(f"\n![]({quote(path.name)})\n" for path in figures)
    write_text_atomically(markdown_path, f"{markdown}{links}\n<!-- {make_provenance_tag('reproduce')} -->\n")
    with atomic_write(csv_path) as staged_path, staged_path.open("w", encoding="utf-8") as file:
        writer = csv.DictWriter(file, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    logger.info(f"Wrote {markdown_path}, {csv_path.name}{f' and {len(figures)} plot(s)' if figures else ''}")
    return ExperimentSummary(markdown, rows, [markdown_path, csv_path, *figures])
