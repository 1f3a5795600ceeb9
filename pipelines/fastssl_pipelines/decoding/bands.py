"""Parsing of --bands, and the choice of channels to display."""

import re
from collections import Counter
from collections.abc import Iterable

from fastssl_pipelines.utils.errors import UsageError

MAX_BANDS = 256
REST = "rest"
_RANGE = re.compile(r"([1-9][0-9]{0,3})(?:-([1-9][0-9]{0,3}))?")

BandSelection = tuple[int | str, ...]  # 1-based band indices in storage order; `REST` stands for all unlisted bands


def get_display_channels(channel_count: int) -> list[int]:
    """Return the three channel indices that teachers and previews use as red, green and blue."""
    return [min(band, channel_count - 1) for band in range(3)]


def parse_band_selection(value: int | str | Iterable[int | str] | None) -> BandSelection | None:
    """Parse 1-based indices, ranges such as `5-13` and `rest`, separated by spaces or commas."""
    if value is None:
        return None
    selection: list[int | str] = []
    for token in " ".join(map(str, [value] if isinstance(value, int | str) else value)).replace(",", " ").split():
        if token == REST:
            selection.append(REST)
        elif (match := _RANGE.fullmatch(token)) and int(match[1]) <= int(match[2] or match[1]):
            selection += range(int(match[1]), int(match[2] or match[1]) + 1)
        else:
            raise UsageError(f"--bands cannot be {token!r}: expected indices counted from 1, ranges (5-13) or rest")
    if len(set(selection)) < len(selection):
        raise UsageError(f"--bands lists band {Counter(selection).most_common(1)[0][0]} twice: list each band once")
    if not 0 < len(selection) <= MAX_BANDS:
        raise UsageError(f"--bands lists {len(selection):,} bands, expected from 1 to {MAX_BANDS}")
    return tuple(selection)


def expand_band_selection(selection: BandSelection, bands: Iterable[int]) -> list[int]:
    """Replace `REST` by the elements of `bands` that `selection` does not list."""
    rest = [band for band in bands if band not in selection]
    return [band for item in selection for band in ([item] if isinstance(item, int) else rest)]
