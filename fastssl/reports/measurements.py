"""The scores and curves of a run. Keys that start with `sample_` come from the online evaluation's sample."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

from fastssl.evaluation.confidence_intervals import compute_wilson_interval
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.scores import Scores, describe_scored_images, find_regressions, read_protocol
from fastssl_pipelines.utils.terminal import escape_unprintable

ACCURACY_TITLES = {
    "knn": "kNN",
    "linear": "linear",
    "balanced_knn": "balanced kNN",
    "balanced_linear": "balanced linear",
    "few_shot": "few-shot",
    "sample_knn": "sample kNN",
    "sample_linear": "sample linear",
}
CURVE_KEYS = ("knn", "linear", "sample_knn", "sample_rank")


def _extract_scores(arrays: dict[str, Any], prefix: str = "", teacher_index: int | None = None) -> Scores:
    scores: Scores = {}
    for name in ("knn", "linear", "rank", "neighbor_precision"):
        if (value := arrays.get(prefix + name)) is not None:
            scores[f"sample_{name}"] = score = float(value if teacher_index is None else value[teacher_index])
            if name in ACCURACY_TITLES:
                scores[f"sample_{name}_interval"] = compute_wilson_interval(score / 100, len(arrays["true"]))
    return scores


def _omit_keys(values: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


class Measurements(NamedTuple):
    """The scores of the full evaluation if there is one, otherwise those of the sample."""

    final: Scores
    initial: Scores
    teachers: list[tuple[str, Scores]]
    scored_images: str  # the image count and protocol; empty without labels

    @classmethod
    def from_sample(cls, arrays: dict[str, Any], teacher_names: tuple[str, ...] = ()) -> Self:
        """`arrays` has the keys of findings.npz."""
        teachers = [(name, _extract_scores(arrays, "teachers_", index)) for index, name in enumerate(teacher_names)]
        scored_images = ""
        if "true" in arrays:
            metadata = {"images": len(arrays["true"]), "protocol": read_protocol(arrays)}
            scored_images = f"a sample: {describe_scored_images(metadata)}"
        return cls(_extract_scores(arrays), _extract_scores(arrays, "start_"), teachers, scored_images)

    @classmethod
    def from_run(cls, run: RunDirectory, include_sample: bool = False) -> Self:
        """`include_sample` keeps the sample's accuracies, to compare with a model that has no full evaluation."""
        sample = cls.from_sample(run.load_report_data(), tuple(teacher.name for teacher in run.load_spec().teachers))
        if not run.scores_path.exists():
            return sample
        full = json.loads(run.scores_path.read_text())
        full_initial = {key.removeprefix("start_"): value for key, value in full.items() if key.startswith("start_")}
        omitted_keys = set() if include_sample else {"sample_linear", "sample_knn"}
        if {key for row in run.read_metrics() for key in row} & {"knn", "sample_knn"} == {"sample_knn"}:
            omitted_keys.discard("sample_knn")  # it is the end point of the only kNN curve
        final, initial = _omit_keys(sample.final, omitted_keys), _omit_keys(sample.initial, omitted_keys)
        teachers = [(name, full.get("teachers", {}).get(name, {})) for name, _ in sample.teachers]
        scored_images = describe_scored_images(full) if "knn" in full else ""
        return cls(final | full, initial | full_initial, teachers, scored_images)

    @property
    def scored_masks(self) -> str:
        """The image count and protocol of the mIoU. Empty if there is none."""
        if "miou" not in self.final:
            return ""
        return describe_scored_images({"images": self.final["miou_images"], "protocol": self.final["miou_protocol"]})

    @property
    def accuracy_keys(self) -> list[str]:
        """The accuracies that are measured on `scored_images`."""
        keys = [key for key in ACCURACY_TITLES if key in self.final]
        return [key for key in keys if not key.startswith("sample_")] or keys

    def describe_regressions(self) -> str:
        """Name each accuracy or mIoU that is below its initial value. Empty if none is."""
        scores = self.final | {f"start_{key}": value for key, value in self.initial.items()}
        titles = {key: f"{ACCURACY_TITLES[key]} accuracy" for key in self.accuracy_keys} | {"miou": "mIoU"}
        changes = [
            f"{titles[key]} ({self.final[key]:.1f}%, from {self.initial[key]:.1f}%)"
            for key in find_regressions(scores, titles, 1)
        ]
        return f"This run ends below its initial weights in {' and '.join(changes)}" if changes else ""

    @property
    def table_rows(self) -> list[Scores]:
        """The final scores, then those of the initial weights and of each teacher, which have a `title`."""
        rows = [{"title": "initial weights"} | self.initial] if self.initial else []
        rows += [{"title": f"teacher {escape_unprintable(Path(name).name)}"} | scores for name, scores in self.teachers]
        return [self.final, *rows] if self.final else [self.final]

    def build_curve_rows(self, metrics: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return `metrics` with the table's initial and final values as the end points of their curves."""
        if not (metrics and self.final):
            return metrics
        first_row = {"epoch": 0} | {key: self.initial[key] for key in CURVE_KEYS if key in self.initial}
        last_row = metrics[-1] | {key: self.final[key] for key in CURVE_KEYS if key in self.final}
        return [_omit_keys(row, {"sample_knn"} - self.final.keys()) for row in (first_row, *metrics[:-1], last_row)]
