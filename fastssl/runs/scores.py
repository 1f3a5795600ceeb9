"""Descriptions of evaluation scores, shared by the terminal, the report, the model card and reproduced tables."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastssl_pipelines.storage.dataset import Manifest

Scores = dict[str, Any]

PROTOCOL_DESCRIPTIONS = {
    "test": "the given test split",
    "val": "the given val split",
    "holdout": "fastssl's 10% holdout",
    "validation": "the --validation holdout",
    "cross-validation": "cross-validation that includes training images",
    "mixed": "the sources' own test splits and holdouts",
    "unrecorded": "a held-out split of unrecorded origin",
}


def get_protocol(manifest: Manifest, split_name: str, is_cross_validated: bool) -> str:
    """Return the key of `PROTOCOL_DESCRIPTIONS` for scores whose held-out images are stored in `split_name`."""
    if is_cross_validated:
        return "cross-validation"
    return "validation" if split_name == "train" else manifest.test_origin


def read_protocol(scores: Mapping[str, Any]) -> str:
    """Return the protocol of `scores`. Those saved without `protocol` record at most `cross_validated`."""
    return str(scores.get("protocol", "cross-validation" if scores.get("cross_validated") else "unrecorded"))


def describe_scored_images(scores: Mapping[str, Any]) -> str:
    """Return a phrase such as "2,000 held-out images (the given test split)"."""
    protocol = read_protocol(scores)
    count = f"{scores['images']:,}" if "images" in scores else "all"
    noun = "images" if protocol == "cross-validation" else "held-out images"
    return f"{count} {noun}" + ("" if protocol == "unrecorded" else f" ({PROTOCOL_DESCRIPTIONS[protocol]})")


def describe_scored_masks(scores: Mapping[str, Any]) -> str:
    """Return a phrase such as "233 held-out images (the given test split), with a probe fitted to 200 masks"."""
    images = describe_scored_images({"images": scores["miou_images"], "protocol": scores["miou_protocol"]})
    masks = f"{scores['miou_masks']:,} mask{'s' * (scores['miou_masks'] > 1)}"
    probes = f"{scores['miou_draws']} probes, each" if scores["miou_draws"] > 1 else "a probe"
    return f"{images}, with {probes} fitted to {masks}" + (" (filled boxes)" if scores["box_masks"] else "")


def describe_task_scores(scores: Mapping[str, Any]) -> str:
    """Return a sentence that compares a fine-tuned head with the frozen probe, given the result of `evaluate_task`."""
    finetuned, probe = (
        "{:.1f}% ({:.1f} to {:.1f})".format(scores[key]["score"], *scores[key]["interval"])
        for key in ("finetuned", "frozen_probe")
    )
    return f"Fine-tuned {scores['metric']} {finetuned}, frozen probe {probe}, on {describe_scored_images(scores)}"


def find_regressions(scores: Mapping[str, Any], keys: Iterable[str], decimal_count: int) -> list[str]:
    """Return the `keys` whose score is below `start_KEY` when both are printed with `decimal_count` decimals."""
    return [
        key
        for key in keys
        if f"start_{key}" in scores and round(scores[key], decimal_count) < round(scores[f"start_{key}"], decimal_count)
    ]
