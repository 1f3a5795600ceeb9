"""Infers one mapping from mask values to classes, from the statistics of all the masks of a dataset."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastssl_pipelines.decoding import masks as decoding
from fastssl_pipelines.decoding.masks import COLOR_FLAG, VALUE_STATISTICS, merge_statistics, unpack_colors
from fastssl_pipelines.sources.read_options import NONE
from fastssl_pipelines.sources.segmentation.annotation_files import BACKGROUND, parse_color
from fastssl_pipelines.sources.segmentation.discovery import MaskError
from fastssl_pipelines.storage.masks import IGNORE_INDEX
from fastssl_pipelines.utils.errors import format_truncated_list

VOID_VALUES = (255, 65535)
VOC_VOID_COLOR = COLOR_FLAG | 0xE0E0C0  # entry 255 of VOC's palette
MAX_CLASSES_PER_MASK = 64
MERGE_INTERVAL = 64  # tables
# Grey levels are at least this far apart, and reach at least this high. Otherwise they are class indices.
MIN_LEVEL_GAP, MIN_TOP_LEVEL = 16, 64
# In noisy masks, distances are the largest difference in any channel.
MAX_NOISE_DISTANCE = 32
TYPICAL_NOISE_DISTANCE = 10
MIN_TYPICAL_FRACTIONS = {"pixels": 0.5, "smooth_pixels": 0.85}  # that are within TYPICAL_NOISE_DISTANCE of a level
MIN_SMOOTH_FRACTION = 0.05  # of a value's pixels; a value with fewer occurs only on edges
MIN_LEVEL_PIXELS = 16
BIN_WIDTH = 8
MIN_NOISY_VALUES = 5  # two levels with 2 x 2 antialiasing
MIN_INSTANCE_VALUES = 8


class MaskStatistics:
    """Accumulates the values of masks, with palette images read both as indices and as colours."""

    def __init__(self) -> None:
        self._tables: dict[bool, list[np.ndarray]] = {False: [], True: []}  # by whether palettes are applied
        self.palette_entries: set[tuple[int, int]] = set()  # the (index, colour) pairs that pixels use
        self.has_direct_masks = False  # masks without a palette
        self.has_lossy_masks = False
        self.zero_one_mask = ""  # the name of a lossless mask with exactly the values 0 and 1
        self.max_cardinality_mask = 0, ""  # the largest number of values in one mask, and its name
        self.value_sets: set[tuple[int, ...]] = set()  # of the masks with up to MAX_CLASSES_PER_MASK values

    def add_mask(self, name: str, table: np.ndarray, palette: np.ndarray | None, is_lossy: bool) -> None:
        colored = table.copy()
        if palette is not None:
            colored["value"] = palette[table["value"]]
            self.palette_entries.update(zip(table["value"].tolist(), colored["value"].tolist(), strict=True))
        for tables, rows in zip(self._tables.values(), (table, colored), strict=True):
            tables.append(rows)
            if len(tables) > MERGE_INTERVAL:
                tables[:] = [merge_statistics(np.concatenate(tables))]
        self.has_direct_masks |= palette is None
        self.has_lossy_masks |= is_lossy
        if not is_lossy and np.array_equal(colored["value"], (0, 1)):
            self.zero_one_mask = name
        self.max_cardinality_mask = max(self.max_cardinality_mask, (len(table), name))
        if len(table) <= MAX_CLASSES_PER_MASK:
            self.value_sets.add(tuple(table["value"].tolist()))

    def get_table(self, applies_palettes: bool) -> np.ndarray:
        return merge_statistics(np.concatenate([np.zeros(0, VALUE_STATISTICS), *self._tables[applies_palettes]]))

    def should_apply_palettes(self) -> bool:
        """Whether the colours identify the classes, as they do after a PNG optimiser or in a greyscale GIF."""
        entries = self.palette_entries
        if all(index == color for index, color in entries):
            return True
        color_counts = Counter(index for index, _ in entries)
        if conflicts := {index for index, count in color_counts.items() if count > 1}:
            # An optimiser gives one colour several indices. Another colour scheme changes several classes' colours.
            return len({color for _, color in entries}) < len(entries) or len(conflicts - {0}) < 2
        return self.has_direct_masks and len(self.get_table(True)) < len(self.get_table(False))


class ClassMapping(NamedTuple):
    kind: str
    classes: list[str]
    ignored: list[str]  # a description of each value that maps to IGNORE_INDEX
    values: np.ndarray  # [V], sorted
    class_indices: np.ndarray  # uint8 [V]
    applies_palettes: bool = False
    class_values: Sequence[int] = ()  # the mask value of each class; empty for annotations

    def map_pixels(self, pixels: np.ndarray, palette: np.ndarray | None) -> np.ndarray:
        """Convert the `pixels` of a `RawMask` to uint8 class indices [H, W]."""
        values = decoding.pack_values(pixels)
        if values.dtype != np.uint8:
            return self.class_indices[np.searchsorted(self.values, values)]
        byte_values = palette if palette is not None and self.applies_palettes else np.arange(256)
        return self.class_indices.take(np.searchsorted(self.values, byte_values), mode="clip").take(values)


def _format_value(value: int, is_color: bool) -> str:
    return ",".join(map(str, unpack_colors(np.array([value]))[0])) if is_color else str(value)


def _is_noisy(table: np.ndarray) -> bool:
    """Whether the values include antialiasing, which occurs only on edges, or noise, which forms no runs."""
    values = table["value"]
    if ((values < 0) | ((values > 255) & (values < COLOR_FLAG))).any():
        return False
    if values[values != 255].max(initial=0) <= MAX_NOISE_DISTANCE:
        return False
    is_noise = (table["smooth_pixels"] < MIN_SMOOTH_FRACTION * table["pixels"]) | (table["pixels"] < 2 * table["runs"])
    is_near_white = (values < 255) & (values >= 255 - TYPICAL_NOISE_DISTANCE) & (values[-1] == 255)
    return bool((is_noise & is_near_white).any() or (len(table) >= MIN_NOISY_VALUES and is_noise.mean() > 0.5))


def _snap_to_levels(table: np.ndarray, example: str) -> np.ndarray:
    """Return the level of each value of noisy masks, or -1 for a value that is between several levels."""
    values, colors = table["value"], unpack_colors(table["value"])
    # Noise spreads a class over many values, so they are pooled in bins. The most common value represents its bin.
    bins = colors // BIN_WIDTH @ (1 << 16, 1 << 8, 1)
    smooth_counts, counts = (np.bincount(bins, table[name])[bins] for name in ("smooth_pixels", "pixels"))
    scores = np.where(smooth_counts >= MIN_SMOOTH_FRACTION * counts, smooth_counts + table["pixels"] / counts, 0)
    distances, levels = np.full(len(table), 256), np.zeros(len(table), np.int64)

    def add_level(index: int) -> None:
        level_distances = np.abs(colors - colors[index]).max(1)
        levels[level_distances < distances] = values[index]
        np.minimum(distances, level_distances, out=distances)

    while (remaining := scores * (distances > MAX_NOISE_DISTANCE)).max() >= MIN_LEVEL_PIXELS:
        add_level(int(remaining.argmax()))
    if len(np.unique(levels)) == 1 and values[-1] < COLOR_FLAG and distances[-1] > 127:
        add_level(-1)  # thin structures, such as cracks, have no interior
    level_count = len(np.unique(levels))
    typical = table[distances <= TYPICAL_NOISE_DISTANCE]
    are_distinct = all(
        typical[name].sum() >= limit * table[name].sum() for name, limit in MIN_TYPICAL_FRACTIONS.items()
    )
    if level_count < 2 or not are_distinct:
        raise MaskError(
            f"the masks, such as {example}, have {len(table):,} continuous or lossily compressed values, "
            "expected distinct classes"
        )
    is_binary = level_count == 2 and values[-1] < COLOR_FLAG
    return levels if is_binary else np.where(distances <= MAX_NOISE_DISTANCE, levels, -1)


def _check_not_instances(statistics: MaskStatistics, table: np.ndarray) -> None:
    count, name = statistics.max_cardinality_mask
    if count > MAX_CLASSES_PER_MASK:
        raise MaskError(f"{name} has {count:,} values, like an instance or depth map: expected a mask of classes")
    id_sets = {tuple(v for v in values if v > 0 and v not in VOID_VALUES) for values in statistics.value_sets} - {()}
    are_counters = len(id_sets) >= 3 and all(ids[-1] == len(ids) for ids in id_sets)
    are_unique = len(id_sets) >= 3 and len(table) > MIN_INSTANCE_VALUES and (table["masks"] == 1).mean() > 0.8
    if are_counters or are_unique:
        raise MaskError(
            f"the masks, such as {name}, appear to hold instance ids: "
            "if their values are classes, list the class names in classes.txt"
        )


def _resolve_ignore(option: str | None, names: dict[int, str], palette: dict[int, int]) -> set[int]:
    """Return the mask values that --mask-ignore names. `palette` is empty unless the values are its indices."""
    if option in (None, NONE):
        return set()
    if re.fullmatch(r"-?\d+", option):
        return {int(option)}
    if (color := parse_color(option)) is not None:
        return {index for index, entry in palette.items() if entry == color} if palette else {color}
    if values := {value for value, name in names.items() if name.casefold() == option.casefold()}:
        return values
    known = f", or one of {format_truncated_list(list(names.values()), 20)}" if names else ""
    raise MaskError(f"--mask-ignore cannot be {option!r}: expected an integer, R,G,B or none{known}")


def _are_indices(values: list[int]) -> bool:
    """Whether the sorted grey `values` are class indices, as opposed to levels that are spaced to be visible."""
    others = [value for value in values if value and value not in VOID_VALUES]
    return bool(others and (others[-1] < MIN_TOP_LEVEL or np.diff(values).min(initial=255) < MIN_LEVEL_GAP))


def map_annotation_classes(classes: list[str], ignore_option: str | None) -> ClassMapping:
    """Return the mapping for masks whose values index `classes`."""
    ignored = _resolve_ignore(ignore_option, dict(enumerate(classes)), {})
    kept = [value for value in range(len(classes)) if value not in ignored]
    indices = np.full(len(classes), IGNORE_INDEX, np.uint8)
    indices[kept] = range(len(kept))
    ignored_names = [name for value, name in enumerate(classes) if value in ignored]
    return ClassMapping("", [classes[value] for value in kept], ignored_names, np.arange(len(classes)), indices)


def _has_mixed_bit_depths(statistics: MaskStatistics) -> bool:
    """Whether the masks are binary, with a foreground of 1, 255 or 65535 that depends on the file."""
    foregrounds = {tuple(filter(None, values)) for values in statistics.value_sets} - {()}
    # If 255 occurs only in uniform masks, it marks unlabelled images.
    are_binary = all(values[0] in (1, *VOID_VALUES) and (0, *values) in statistics.value_sets for values in foregrounds)
    return are_binary and len(foregrounds) > 1 and all(len(values) == 1 for values in foregrounds)


def _select_names(name_tables: Sequence[dict[int, str]], values: set[int], palette: dict[int, int]) -> dict[int, str]:
    """Return the first of `name_tables` that covers `values`. One of colours also names the indices of `palette`."""
    for names in name_tables:
        if palette and max(names) >= COLOR_FLAG:
            names = {index: names[color] for index, color in palette.items() if color in names}
        if names.keys() >= values:
            return names
    return {}


def _find_nearby_values(values: list[int], targets: set[int]) -> set[int]:
    """Return the `values` that compression may have shifted from one of `targets`."""
    distances = np.abs(unpack_colors(np.array(values))[:, None] - unpack_colors(np.array([*targets]))).max(2)
    return {value for value, row in zip(values, distances, strict=True) if row.min() <= TYPICAL_NOISE_DISTANCE}


def infer_classes(
    statistics: MaskStatistics, name_tables: Sequence[dict[int, str]], ignore_option: str | None
) -> ClassMapping:
    """Raise MaskError if the values are not classes. `name_tables` are candidates for the class names by value."""
    applies_palettes = statistics.should_apply_palettes()
    palette = {} if applies_palettes else dict(sorted(statistics.palette_entries))
    table, example = statistics.get_table(applies_palettes), statistics.max_cardinality_mask[1]
    if palette and len(table) > MAX_CLASSES_PER_MASK and _is_noisy(colors := statistics.get_table(True)):
        applies_palettes, palette, table = True, {}, colors
    is_noisy = not palette and (statistics.has_lossy_masks or _is_noisy(table))
    levels = _snap_to_levels(table, example) if is_noisy else table["value"]
    if is_noisy and statistics.zero_one_mask:
        raise MaskError(
            f"{statistics.zero_one_mask} has the values 0 and 1, and other masks are antialiased or lossily "
            "compressed: save every mask with 0 and 255"
        )
    if ignore_option is None and not palette and np.isin(levels, (0, 1, *VOID_VALUES)).all():
        levels = np.sign(levels) * 255 if _has_mixed_bit_depths(statistics) else levels
    values = [value for value in np.unique(levels).tolist() if value >= 0]
    labeled_values = [value for value in values if str(value) != ignore_option]
    is_color = max(values, default=0) >= COLOR_FLAG
    are_indices = values != [0, 255] if palette else not is_color and not is_noisy and _are_indices(labeled_values)

    void_values = () if ignore_option == NONE else VOID_VALUES if are_indices else (VOC_VOID_COLOR,)
    ignored = set(values).intersection(void_values)
    names = _select_names(name_tables, set(labeled_values) - ignored, palette)
    if not is_noisy and not names:
        _check_not_instances(statistics, table)
    ignored |= _resolve_ignore(ignore_option, names, palette)
    if is_noisy and ignored:
        ignored = _find_nearby_values(values, ignored)
    kept = [value for value in values if value not in ignored]
    if not 2 <= len(kept) <= IGNORE_INDEX:
        raise MaskError(f"the masks, such as {example}, have {len(kept):,} class(es): expected 2 to {IGNORE_INDEX}")
    # An index keeps its value, even if a lower one is absent.
    class_values = list(range(kept[-1] + 1)) if are_indices and kept[-1] < IGNORE_INDEX else kept
    class_indices = np.where(np.isin(levels, kept), np.searchsorted(class_values, levels), IGNORE_INDEX)

    kind = ("palette" if palette else "index") if are_indices else "colour" if is_color else "grey-level"
    if kind == "grey-level" and len(kept) == 2 and kept[0] <= MAX_NOISE_DISTANCE:
        kind, names = "binary", names or dict(zip(kept, (BACKGROUND, "foreground"), strict=True))
    classes = [names.get(value) or _format_value(value, is_color) for value in class_values]
    classes = [
        f"{name} {_format_value(value, is_color)}" if classes.count(name) > 1 else name
        for name, value in zip(classes, class_values, strict=True)
    ]
    ignored_names = [_format_value(value, is_color) for value in values if value in ignored]
    if (levels < 0).any():
        ignored_names.append("values between classes" if is_noisy else "negative values")
    kind = f"noisy {kind}" if is_noisy else kind
    return ClassMapping(
        kind, classes, ignored_names, table["value"], class_indices.astype(np.uint8), applies_palettes, class_values
    )
