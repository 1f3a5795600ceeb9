"""Support for datasets that were prepared by earlier releases."""

import re
from typing import Any

# Earlier formats store group ids for tiles and pages only, and list exact duplicates in `Manifest.repeats`.
FIRST_FORMAT_WITH_GROUPS = 3
LEGACY_GROUP_FILE = "{split}.scenes.bin"


def _infer_test_origin(summary: list[str]) -> str:
    if any(line.startswith("There is no labelled test split") for line in summary):
        return "holdout"
    if any(line.startswith("The val split evaluates") for line in summary):
        return "val"
    return "test" if summary else "unrecorded"


def migrate_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the parsed `fields` of dataset.json, with the keys that earlier releases did not write."""
    is_holdout = fields.get("held_out_scenes", False)  # format 2 records it for tiles and pages only
    return {"is_holdout": is_holdout, "test_origin": _infer_test_origin(fields.get("summary", []))} | fields


def infer_mask_values(class_names: list[str]) -> list[int] | list[tuple[int, ...]]:
    """Return the mask values of data that records none: those that the class names imply, or else the indices."""
    if class_names == ["background", "foreground"]:
        return [0, 255]
    if all(name.isdecimal() for name in class_names):
        return list(map(int, class_names))
    if all(re.fullmatch(r"\d+,\d+,\d+", name) for name in class_names):
        return [tuple(map(int, name.split(","))) for name in class_names]
    return list(range(len(class_names)))
