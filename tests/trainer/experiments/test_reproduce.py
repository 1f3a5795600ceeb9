import gc
import json
import math
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from scipy import stats

import fastssl
from fastssl import UsageError, cli
from fastssl.config.recipes import RECIPE_NAMES
from fastssl.engine.trainer import Trainer
from fastssl.evaluation import probes
from fastssl.experiments import TABLE_NAMES, runner
from fastssl.experiments.grid import Cell, ExperimentGrid
from fastssl.experiments.summary import compute_interval_half_width, compute_welch_p_value
from fastssl.reports import feature_analysis, report
from fastssl.runs.run_directory import RunDirectory
from support.figures import capture_figures
from support.helpers import assert_same_weights, load_run_weights, make_flags, read_csv_rows
from support.native_files import write_svhn

CELL_COUNTS = {
    "claims": 30,
    "geo-ablations": 12,
    "geo-figure2": 12,
    "geo-table2": 9,
    "geo-table3": 9,
    "geo-table4": 12,
    "geo-table5": 8,
    "geo-table6": 30,
    "geo-table9": 12,
    "mt-figure2": 9,
    "mt-table1": 36,
}
FIGURE_NAMES = {"geo-table5": "confusion-invariant-svhn-6-9", "geo-figure2": "curves", "mt-figure2": "curves"}
CUSTOM_TABLE = """
seeds = 2
[rows]
plain = { paper = [50] }
warped = { geo = "affine", paper = [52.5] }
"""


@pytest.fixture(autouse=True)
def custom_table():
    Path("custom.toml").write_text(CUSTOM_TABLE)


@pytest.fixture(autouse=True)
def cheap_finalization(monkeypatch):
    """Other tests cover the full-length Adam probe and each run's report."""
    monkeypatch.setattr(probes, "ADAM_EPOCHS", 2)
    monkeypatch.setattr(feature_analysis, "_compute_tsne", lambda features: np.zeros((len(features), 2)))
    monkeypatch.setattr(report, "_render_page", lambda *_: "")
    monkeypatch.setattr(gc, "collect", lambda: 0)  # a full collection takes longer than these runs


def get_run_paths(row):
    return [Path("reproduced/runs", name) for name in row["runs"].split()]


def plan_runs(table, cells, **options):
    """Return the rows of a dry run with one seed."""
    return fastssl.reproduce(table, cells, seeds=1, dry_run=True, **options).rows


def plan_run_path(table, cell, **options):
    return plan_runs(table, cell, **options)[0]["folder"]


def forbid_training(monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: pytest.fail("a finished run was trained again"))


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLE_NAMES)
def test_every_cell_resolves_to_a_distinct_config_under_every_recipe(table):
    for recipe in (None, *RECIPE_NAMES):
        grid = ExperimentGrid(table, recipe, {})
        assert len(grid.add_baselines(grid.cells)) == CELL_COUNTS[table], recipe
        configs = {grid.resolve_cell(cell).resolve_defaults(32) for cell in grid.cells}
        assert len(configs) == CELL_COUNTS[table] // (2 if table == "claims" else 1), recipe
        assert {config.objective.loss for config in configs} == {"cosine"}, recipe


@pytest.mark.parametrize(
    ("table", "cell", "expected"),
    [
        ("mt-table1", "k3/cifar10-1024", {"backbone": "resnet18", "branches": 3, "batch_size": 1024, "epochs": 800}),
        ("mt-table1", "k2/stl10-256", {"backbone": "resnet50", "branches": 2}),
        ("geo-table6", "byol-shear/svhn", {"geo_loss": "logcosh", "optimiser": "sgd", "probe": "adam"}),
        ("geo-table6", "simclr-shear/svhn", {"geo_loss": "mse", "optimiser": "adam"}),
    ],
)
def test_cells_have_the_published_options(table, cell, expected):
    config = ExperimentGrid(table, None, {}).resolve_cell(Cell(*cell.split("/")))
    assert config.to_options(include=set(expected)) == expected


def test_cells_have_the_published_accuracies_baselines_and_decays():
    assert ExperimentGrid("mt-table1", None, {}).get_published_accuracy(Cell("k3", "cifar10-1024")) == 91.56
    assert ExperimentGrid("geo-table6", None, {}).get_baseline(Cell("byol-shear", "svhn")) == Cell("byol", "svhn")
    grid = ExperimentGrid("mt-figure2", "fast", {})
    decays = [grid.resolve_cell(cell).objective.target_decays for cell in grid.select_cells(["*512"])]
    assert [len(set(values)) for values in decays] == [1, 1, 3]


@pytest.mark.parametrize(
    "table", [name if name == "geo-table5" else pytest.param(name, marks=pytest.mark.slow) for name in TABLE_NAMES]
)
def test_one_cell_of_each_table_trains(table, tiny, tmp_path, capsys):
    cell, options = str(ExperimentGrid(table, None, {}).cells[-1]), tiny
    if table == "geo-table5":
        write_svhn(tmp_path / "svhn")
        options = tiny | {"data": str(fastssl.prepare("svhn", tmp_path / "svhn").directory)}
    cli.main(["reproduce", table, "--cells", cell, "--seeds", "1", *make_flags(**options)])
    (row,) = (row for row in read_csv_rows(f"reproduced/{table}.csv") if row["cell"] == cell)
    (run,) = map(RunDirectory, get_run_paths(row))
    output = capsys.readouterr().out
    assert float(row["linear"]) == json.loads(run.scores_path.read_text())["linear"]
    assert row["setup"] == "scaled down" and "Scaled down" in output
    assert Path(f"reproduced/{table}.md").read_text().startswith(output.strip())
    assert table not in FIGURE_NAMES or Path(f"reproduced/{table}-{FIGURE_NAMES[table]}.png").exists()
    if table == "geo-table5":
        with np.load(run.get_result_path("adam")) as result:
            assert set(result["true"]) == {6, 9} >= set(result["predicted"])


@pytest.mark.slow
def test_the_summary_aggregates_finished_runs_without_retraining(tiny, monkeypatch):
    plain, warped = fastssl.reproduce("custom.toml", **tiny, eval_every=1).rows
    runs = [RunDirectory(path) for path in get_run_paths(plain) + get_run_paths(warped)]
    configs = [run.load_spec().config for run in runs]
    expected = [("none", 0), ("none", 1), ("affine", 0), ("affine", 1)]
    assert [(config.geometry.geo, config.schedule.seed) for config in configs] == expected
    assert json.loads(runs[3].scores_path.read_text()) == fastssl.eval(runs[3].path)
    # All seeds reach the same accuracy on this data, so the statistics are tested on substituted scores.
    for run, linear in zip(runs, [60, 62, 70, 71], strict=True):
        with np.load(path := run.get_result_path("lbfgs")) as result:
            arrays = dict(result) | {"linear": linear, "start_linear": 30}
        np.savez(path, **arrays)
    figures = capture_figures(monkeypatch, "plot_accuracy_by_epoch")
    forbid_training(monkeypatch)
    summary = fastssl.reproduce("custom.toml", **tiny, eval_every=1, log_every=3)
    plain, warped = summary.rows
    assert (warped["linear"], warped["gain"], warped["paper_gain"], plain["p"]) == (70.5, 9.5, 2.5, None)
    assert warped["p"] == pytest.approx(stats.ttest_ind([70, 71], [60, 62], equal_var=False).pvalue)
    assert plain["interval"] == pytest.approx(63.657, abs=1e-3)
    assert "error shear x" in warped and "error shear x" not in plain and "| 70.50 " in str(summary)
    first_epoch_mean = np.mean([row["linear"] for run in runs[2:] for row in run.read_metrics() if "linear" in row])
    assert figures[0].axes[0].lines[1].get_xydata().tolist() == [[0, 30], [1, first_epoch_mean], [1.5, 70.5]]
    assert "0 runs remain" in str(fastssl.reproduce("custom.toml", **tiny, eval_every=1, dry_run=True))


@pytest.mark.slow
def test_an_interrupted_run_resumes(tiny, monkeypatch):
    options = tiny | {"cells": "warped", "seeds": 1, "checkpoint_every": 5}
    run_step, step_indices = Trainer.train_step, []

    def interrupt_once(self, index, batches):
        step_indices.append(index)
        if step_indices == [*range(7)]:
            raise KeyboardInterrupt
        return run_step(self, index, batches)

    monkeypatch.setattr(Trainer, "train_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        fastssl.reproduce("custom.toml", **options)
    assert fastssl.reproduce("custom.toml", **options, dry_run=True).rows[0]["state"] == "started"
    (run,) = get_run_paths(fastssl.reproduce("custom.toml", **options).rows[1])
    assert step_indices[7:] == [*range(5, 12)]
    assert_same_weights(run, fastssl.train("byol", **tiny, geo="affine"))


def test_failed_and_locked_runs_do_not_stop_the_others(tiny):
    Path("custom.toml").write_text("[rows]\nbad = { optimiser = 'sgd', lr = 1e30 }\nlocked = { tau = 0.5 }\ngood = {}")
    locked_path = plan_run_path("custom.toml", "locked", **tiny)
    lock = FileLock(locked_path.with_name(f".{locked_path.name}.lock"))
    with lock, pytest.raises(UsageError, match=r"1 of 3 runs failed.*bad/all"):
        fastssl.reproduce("custom.toml", seeds=1, **tiny)
    assert [row["seeds"] for row in read_csv_rows("reproduced/custom.csv")] == ["0", "0", "1"]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), SystemExit(2), SystemExit(143)], ids=repr
)
def test_only_a_signal_aborts_a_table(tiny, monkeypatch, error):
    def fail_without_warp(*arguments, **options):
        if options["geo"] == "none":
            raise error
        return fastssl.train(*arguments, **options)

    monkeypatch.setattr(runner, "train", fail_without_warp)
    is_signal = error.args == (143,)
    with pytest.raises(SystemExit if is_signal else UsageError):
        fastssl.reproduce("custom.toml", seeds=1, **tiny | {"max_steps": 2})
    assert Path("reproduced/custom.md").exists() != is_signal


def test_changing_the_probe_only_evaluates_again(tiny, monkeypatch):
    (run,) = get_run_paths(fastssl.reproduce("custom.toml", "plain", 1, **tiny).rows[0])
    forbid_training(monkeypatch)
    (row,) = fastssl.reproduce("custom.toml", "plain", 1, probe="adam", **tiny).rows
    assert get_run_paths(row) == [run] and row["linear"] == fastssl.eval(run, probe="adam")["linear"]


def test_a_dry_run_needs_no_data_and_writes_nothing(tmp_path):
    rows = plan_runs("mt-table1", ["cifar10-256", "k2/stl10-512"])
    assert [row["steps"] for row in rows] == [800 * 195] * 3 + [800 * 205]
    assert {row["setup"] for row in rows} == {"as written"}
    # ResNet-18 with the small stem takes 0.556 billion multiply-adds at 32 px.
    expected = [800 * 195 * 256 * pass_count * 1.111e-6 for pass_count in (8, 15, 24)]
    assert [row["pflop"] for row in rows[:3]] == pytest.approx(expected, 1e-3)
    assert [path.name for path in tmp_path.iterdir()] == ["custom.toml"]


@pytest.mark.parametrize("schedule", [{}, {"epochs": 3}])
def test_cells_match_their_baseline_in_epochs_or_in_compute(schedule):
    by_epochs = plan_runs("mt-table1", "cifar10-256", recipe="cpu", **schedule)
    by_compute = plan_runs("mt-table1", "cifar10-256", recipe="cpu", **schedule, equal_compute=True)
    assert len({row["steps"] for row in by_epochs}) == 1 and by_epochs[0] == by_compute[0]
    relative_costs = [row["million_passes"] / by_epochs[0]["million_passes"] for row in by_epochs]
    assert relative_costs == pytest.approx([1, 15 / 8, 3])
    assert [row["pflop"] for row in by_compute] == pytest.approx([by_epochs[0]["pflop"]] * 3, rel=2e-3)


def test_tables_share_runs_and_overrides_do_not():
    path = plan_run_path("geo-table2", "affine/svhn")
    assert path.name == "simclr-svhn-f29f980bad-seed0"  # existing output directories depend on this hash
    assert path == plan_run_path("geo-ablations", "affine/svhn", device="cpu")
    assert path != plan_run_path("geo-table2", "affine/svhn", batch_norm="per-rank")
    assert path != plan_run_path("geo-table2", "affine/svhn", epochs=5)


def test_initial_weights_are_identified_by_content(tiny, finished_run):
    state = load_run_weights(finished_run)
    torch.save(state, "init.pt")
    path = plan_run_path("custom.toml", "plain", init="init.pt", **tiny)
    assert path == plan_run_path("custom.toml", "plain", init=finished_run, **tiny)
    torch.save({name: 2 * tensor for name, tensor in state.items()}, "init.pt")
    assert path != plan_run_path("custom.toml", "plain", init="init.pt", **tiny)


def test_cells_inherit_the_size_and_backbone_that_init_records(finished_run):
    (inherited,) = plan_runs("custom.toml", "plain", init=finished_run)
    assert [inherited] == plan_runs("custom.toml", "plain", init=finished_run, backbone="convnet", size=16)
    assert inherited["pflop"] < plan_runs("custom.toml", "plain", init=finished_run, size=32)[0]["pflop"]


def test_a_partial_copy_of_the_data_counts_as_scaled_down(tmp_path):
    write_svhn(tmp_path / "svhn")
    fastssl.prepare("svhn", tmp_path / "svhn")
    assert [row["setup"] for row in plan_runs("geo-table3", "byol")] == ["as written", "as written", "scaled down"]
    assert plan_runs("geo-table3", "byol/cifar10", lr=0.1)[0]["setup"] == "changed"


@pytest.mark.parametrize(
    ("arguments", "table_text", "message"),
    [
        ("geo-tabel2", "", "did you mean geo-table2"),
        ("geo-table2 --cells k3", "", "rows are simclr, homography, affine"),
        ("geo-table2 --seeds 0", "", "--seeds cannot be 0"),
        ("geo-table2 --geo affine", "", "simclr/cifar10 and homography/cifar10 identical"),
        ("geo-table2 --branches 2", "", "cell simclr/cifar10, --branches does nothing because SimCLR has no target"),
        ("mt-table1 --batch-size 64", "", "select with --cells"),
        ("custom.toml", "[rows]\na = { epoch = 3 }", "rows.a: epoch is not an option: did you mean epochs"),
        ("custom.toml", "[rows]\na = { baseline = 'b' }", "baseline 'b' of row a is not one of a"),
        ("custom.toml", "[rows]\na = { paper = [1, 2] }", "`paper` of row a has 2 values: expected 1"),
        ("custom.toml", "[rows]\n'=cmd()' = {}", "should match pattern"),
        ("custom.toml", "", "rows"),
    ],
)
def test_invalid_arguments_and_tables_are_rejected(arguments, table_text, message, capsys):
    Path("custom.toml").write_text(table_text)
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["reproduce", *shlex.split(arguments), "--dry-run"])
    assert exit_info.value.code == 2 and message in capsys.readouterr().err


def test_statistics_match_tabulated_t_values():
    assert compute_interval_half_width([1, 2, 3]) == pytest.approx(9.925 / math.sqrt(3), abs=1e-3)
    # Equal sizes and variances give 4 degrees of freedom, where t = 4.604 has p = 0.01.
    shifted = np.array([1, 2, 3]) + 4.604 * math.sqrt(2 / 3)
    assert compute_welch_p_value(shifted, [1, 2, 3]) == pytest.approx(0.01, abs=1e-5)
    assert compute_interval_half_width([1]) is None
    assert compute_welch_p_value([1], [1, 2]) is None and compute_welch_p_value([1, 1], [2, 2]) is None


def test_the_dense_weight_changes_a_runs_name_only_where_a_dense_loss_is_active():
    Path("table.toml").write_text('[rows]\nplain = {}\nwarped = { geo = "affine" }\n')
    assert plan_run_path("table.toml", "plain") == plan_run_path("table.toml", "plain", dense_weight=0)
    assert plan_run_path("table.toml", "warped") != plan_run_path("table.toml", "warped", dense_weight=0)
