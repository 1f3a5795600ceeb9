"""Compare the kNN accuracy, linear-probe accuracy and mIoU of runs or pretrained models."""

import json
from argparse import ArgumentParser
from typing import Any, get_args

import fastssl
from fastssl.commands import common
from fastssl.config.schema import Probe
from fastssl.runs.scores import describe_scored_images, describe_scored_masks, describe_task_scores, find_regressions
from fastssl_pipelines.utils.terminal import escape_unprintable

COLUMN_TITLES = {
    "knn": "kNN",
    "linear": "linear",
    "balanced_knn": "balanced kNN",
    "balanced_linear": "balanced linear",
    "few_shot": "{shots}-shot",
    "miou": "mIoU",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="model", help=common.MODEL_HELP)
    common.add_data(parser, "Images with labels or masks. Default: the runs' data.")
    common.add_config_options(parser, *common.LAYOUT_OPTIONS, *common.MASK_OPTIONS, "frame_interval")
    shots_help = "Also measure accuracy with K labels per class, and measure mIoU with K masks."
    parser.add_argument("--shots", type=int, metavar="K", help=shots_help)
    parser.add_argument("--probe", choices=get_args(Probe), help="Type of linear probe. Default: the first run's.")
    common.add_size(parser)
    common.add_backbone(parser)
    parser.add_argument("--json", action="store_true", help="Print the scores as JSON.")
    common.add_device(parser)
    common.add_precision(parser, "auto")


def _list_rows(name: str, scores: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Return (title, scores) for a model, for its initial weights and for each of its teachers."""
    initial_scores = {key.removeprefix("start_"): value for key, value in scores.items() if key.startswith("start_")}
    teacher_rows = [(f"  teacher {teacher}", values) for teacher, values in scores.get("teachers", {}).items()]
    return [(name, scores), *([("  initial weights", initial_scores)] if initial_scores else []), *teacher_rows]


def _format_table(table: list[list[str]]) -> list[str]:
    table = [list(map(escape_unprintable, row)) for row in table]
    column_widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["   ".join(map(str.ljust, row, column_widths)).rstrip() for row in table]


def _format_score(scores: dict[str, Any], key: str) -> str:
    return "{:.2f}% ({:.1f} to {:.1f})".format(scores[key], *scores[f"{key}_interval"]) if key in scores else "-"


def _format_class_iou(rows: list[tuple[str, dict[str, Any]]]) -> list[str]:
    """Return a table with a row for each class, and a column for each of `rows` that has `class_iou`."""
    columns = [(title.strip(), scores["class_iou"]) for title, scores in rows if "class_iou" in scores]
    table = [["IoU by class", *(title for title, _ in columns)]]
    for name in dict.fromkeys(name for _, class_iou in columns for name in class_iou):
        table.append([name, *(f"{class_iou[name]:.1f}%" if name in class_iou else "-" for _, class_iou in columns)])
    return _format_table(table)


def _format_results(results: dict[str, dict[str, Any]], shots: int | None) -> list[str]:
    merged = {key: value for scores in results.values() for key, value in scores.items()}  # all share their metadata
    titles = {key: title.format(shots=shots) for key, title in COLUMN_TITLES.items() if key in merged}
    rows = [row for item in results.items() for row in _list_rows(*item)]
    cells = [[name, *(_format_score(scores, key) for key in titles)] for name, scores in rows]
    lines = _format_table([["", *titles.values()], *cells])
    if "knn" in merged:
        lines.append(f"Scored on {describe_scored_images(merged)}.")
    if "miou" in merged:
        lines.append(f"mIoU is scored on {describe_scored_masks(merged)}.")
    lines[-1] += " Ranges are 95% confidence intervals."
    for key, noun in {"leaked_images": "images", "miou_leaked_images": "masks"}.items():
        if leaked_count := merged.get(key):
            lines.append(f"Excluded {leaked_count:,} given test {noun}, since they are related to training images.")
    for name, scores in results.items():
        keys = find_regressions(scores, titles, 2)
        accuracies = " and ".join(titles[key] for key in keys if key != "miou")
        if regressions := [f"{accuracies} accuracy"] * bool(accuracies) + ["mIoU"] * ("miou" in keys):
            lines.append(f"{name} is below its initial weights in {' and '.join(regressions)}.")
    lines += [
        f"{name}: {describe_task_scores(scores['task'])}." for name, scores in results.items() if "task" in scores
    ]
    return [*lines, "", *_format_class_iou(rows)] if "miou" in merged else lines


def run_command(models: list[str], **options: Any) -> None:
    as_json = options.pop("json", False)
    results = fastssl.eval(models, **options, all_ranks=common.is_torchrun_worker())
    if not common.is_main_process():
        return
    if as_json:
        print(json.dumps(results if len(models) > 1 else results[models[0]]))
    else:
        common.print_lines(*_format_results(results, options.get("shots")))
