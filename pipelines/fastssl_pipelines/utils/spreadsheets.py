"""Escaping of CSV cells with a leading apostrophe, which spreadsheets treat as a marker for text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable

QUOTE = "'"
PLAIN_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,10}")  # a spreadsheet saves these unchanged
FORMULA = re.compile(r"'*[\s=+\-@]")
NUMBER_OR_DATE = re.compile(r"'*([0-9.,][0-9.,:/%eE+\- ]*|true|false)", re.IGNORECASE)


def _is_formula(text: str) -> bool:
    return bool(FORMULA.match(text)) and not PLAIN_NUMBER.fullmatch(text)


def _needs_escaping(text: str) -> bool:
    return _is_formula(text) or (bool(NUMBER_OR_DATE.fullmatch(text)) and not PLAIN_NUMBER.fullmatch(text))


def escape_name(name: str) -> str:
    """Escape formulas, numbers and dates, since a name such as 007 or 3/4 must survive a round trip."""
    return QUOTE + name if _needs_escaping(name) else name


def escape_label(label: str) -> str:
    """Escape formulas, and a leading apostrophe that `unescape_cell` would remove. labeling_page.js does the same."""
    return escape_name(label) if _is_formula(label) or label.startswith(QUOTE) else label


def format_cell(name: str) -> str:
    """Return `name` as it is read back from a table: valid UTF-8, without surrounding spaces."""
    return name.encode(errors="backslashreplace").decode().strip()


def unescape_cell(cell: str) -> str:
    """Invert `escape_name` and `escape_label`."""
    return cell[1:] if cell.startswith(QUOTE) and _needs_escaping(cell[1:]) else cell


def normalize_spellings(labels: Iterable[str], log: Callable[[str], None]) -> dict[str, str]:
    """Map each label to its most common spelling, ignoring a final period, and case unless it is one letter."""
    by_key: dict[str, str] = {}
    spellings = {}
    for label, _ in Counter(labels).most_common():
        key = unicodedata.normalize("NFKC", label).casefold().removesuffix(".") if len(label) > 1 else label
        spellings[label] = by_key.setdefault(key, label)
        if spellings[label] != label:
            log(f"Treating the label {label!r} as {spellings[label]!r}")
    return spellings
