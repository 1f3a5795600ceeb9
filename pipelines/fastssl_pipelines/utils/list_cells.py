"""Detects and parses text cells that hold several labels, such as `Effusion|Mass`."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence, Set
from contextlib import suppress

LIST_LITERAL = re.compile(r"""\[(\s*|\s*['"\d].*)\]|[({]\s*['"].*[)}]""")
SEPARATORS = (";", ",", "+", "/", "&", " ")  # these may also occur inside a class name


def _find_joined_value(values: Set[str], separator: str) -> str | None:
    """Return a value that joins several labels, if most values with `separator` do."""
    items = {value: frozenset(filter(None, map(str.strip, value.split(separator)))) for value in sorted(values)}
    joined = {value: parts for value, parts in items.items() if len(parts) > 1}
    single = {part for parts in items.values() if len(parts) == 1 for part in parts}
    counts = Counter(part for parts in items.values() for part in parts)
    lengths = set(map(len, items.values()))
    # `cat,dog` beside `cat` and `dog` is a list. `tench, Tinca tinca` and `Tomato, healthy` are not.
    lists = [value for value, parts in joined.items() if parts <= single]
    if separator == ";":
        lists = [value for value, parts in joined.items() if not parts.isdisjoint(single)]
    elif separator == "," and any(counts[part] > 1 for part in single):
        lists = [value for value, parts in joined.items() if all(counts[part] > 1 for part in parts)]
    elif len(lists) < 2 and not all(map(str.isdecimal, counts)):  # as `orange juice` beside `orange` and `juice`
        lists = []
    if len(lengths) > 2 and len(values) > 2 * len(counts):  # many combinations of few items
        lists = list(joined)
    return lists[0] if lists and 2 * len(lists) >= len(joined) else None


def find_list_value(values: Set[str]) -> str | None:
    """Return an example if the distinct `values` of a column are lists of labels, or None if they are class names."""
    if literals := [value for value in values if "|" in value or LIST_LITERAL.fullmatch(value)]:
        return min(literals)
    separators = (separator for separator in SEPARATORS if any(separator in value for value in values))
    return next(filter(None, (_find_joined_value(values, separator) for separator in separators)), None)


def encode_label_sets(cells: Sequence[str]) -> list[str]:
    """Return each cell's labels as a sorted JSON list, which is the name of its class. An empty cell stays empty."""
    cells = [unicodedata.normalize("NFC", cell).strip() for cell in cells]
    separator = next((separator for separator in "|;," if any(separator in cell for cell in cells)), None)

    def encode_cell(cell: str) -> str:
        if LIST_LITERAL.fullmatch(cell):
            names = [name.strip().strip("'\"") for name in cell[1:-1].split(",")]
        else:
            names = [name.strip() for name in cell.split(separator)]
        return json.dumps(sorted(set(names) - {""}), ensure_ascii=False) if cell else ""

    return list(map(encode_cell, cells))


def decode_label_sets(class_names: Sequence[str]) -> list[set[str]] | None:
    """Return the labels of each class if all names are from `encode_label_sets`, and otherwise None."""
    with suppress(ValueError):
        if all(name == "[]" or name.startswith('["') for name in class_names):
            return [set(map(str, json.loads(name))) for name in class_names]
    return None
