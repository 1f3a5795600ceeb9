"""The user's options for reading a source."""

import fnmatch
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastssl_pipelines.decoding.axes import parse_axes
from fastssl_pipelines.decoding.bands import REST, BandSelection, parse_band_selection
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.remote import is_url
from fastssl_pipelines.utils.terminal import logger

TILE_SIZES = range(8, 4097)
DEFAULT_FRAME_INTERVAL = 1.0
MIN_FRAME_INTERVAL = 0.001  # the resolution of the times in frame names
FROM_DIRECTORIES = "folders"
NONE = "none"
LabelsArgument = str | Path | Sequence[str | Path] | None


class ReadOptions(NamedTuple):
    """The options of `prepare` with the same names. None means unset."""

    labels: str | tuple[str, ...] | None = None  # a tuple holds two or more tables
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    bands: BandSelection | None = None  # `rest` alone resets an inherited selection
    axes: str | None = None
    tile: int | None = None  # 0 resets an inherited size
    groups: str | None = None
    masks: str | None = None
    mask_ignore: str | None = None
    frame_interval: float | None = None  # 0 resets an inherited interval

    @classmethod
    def from_arguments(
        cls,
        labels: LabelsArgument = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        bands: int | str | Sequence[int | str] | None = None,
        axes: str | None = None,
        tile: int | str | None = None,
        groups: str | int | None = None,
        masks: str | Path | None = None,
        mask_ignore: str | int | None = None,
        frame_interval: float | str | None = None,
    ) -> "ReadOptions":
        """Validate the arguments. The path of a label file is made absolute."""
        file_options = _parse_labels(labels), _parse_globs(include), _parse_globs(exclude)
        groups, masks, mask_ignore = (None if value is None else str(value) for value in (groups, masks, mask_ignore))
        decoding_options = parse_band_selection(bands), parse_axes(axes), parse_tile(tile)
        return cls(*file_options, *decoding_options, groups, masks, mask_ignore, parse_frame_interval(frame_interval))

    @property
    def label_tables(self) -> tuple[str, ...]:
        """The values of `labels` that name a table."""
        if isinstance(self.labels, tuple):
            return self.labels
        return () if self.labels in (None, FROM_DIRECTORIES, NONE) else (str(self.labels),)

    def replace_labels(self, labels: LabelsArgument) -> "ReadOptions":
        return self._replace(labels=_parse_labels(labels))

    @property
    def file_options(self) -> "ReadOptions":
        """The options that select files and labels."""
        return ReadOptions(self.labels, self.include, self.exclude)

    @property
    def group_level(self) -> str | None:
        """`groups` if it selects directories: `folders` or a depth."""
        return self.groups if self.groups and (self.groups == FROM_DIRECTORIES or self.groups.isdecimal()) else None

    @property
    def group_column(self) -> str | None:
        """The column that `groups` names, `none` if no column defines groups, or None to detect it."""
        return NONE if self.group_level else self.groups

    @property
    def mask_options(self) -> "ReadOptions":
        return ReadOptions(masks=self.masks, mask_ignore=self.mask_ignore)

    @property
    def mask_glob(self) -> str | None:
        return None if self.masks == NONE else self.masks

    @property
    def requires_masks(self) -> bool:
        """Whether the user asked for masks, so that unusable masks are an error."""
        return self.masks != NONE and bool(self.masks or self.mask_ignore)

    def inherit_prepared(self, prepared: "ReadOptions", source_name: str) -> "ReadOptions":
        """Fill unset options from those that the source was last `prepared` with, and log it if that changes any."""
        options = self.with_defaults(prepared).remove_resets()
        if options != self.remove_resets():
            logger.info(f"Reading {source_name} as it was last prepared, with {options}")
        return options

    def with_defaults(self, defaults: "ReadOptions") -> "ReadOptions":
        """Fill unset options from `defaults`. The three `file_options` are inherited together or not at all."""
        base = defaults if self.file_options == DEFAULT_READ_OPTIONS else self
        names = ("bands", "axes", "groups", "masks", "mask_ignore")
        values = {name: getattr(self, name) or getattr(defaults, name) for name in names}
        for name in ("tile", "frame_interval"):
            values[name] = getattr(defaults if getattr(self, name) is None else self, name)
        return base._replace(**values)

    def remove_resets(self) -> "ReadOptions":
        """Unset the values whose only purpose is to reset an inherited option."""
        bands = None if self.bands == (REST,) else self.bands
        return self._replace(bands=bands, tile=self.tile or None, frame_interval=self.frame_interval or None)

    def __str__(self) -> str:
        flags = (name.replace("_", "-") for name in self._fields)
        values = dict(zip(flags, (value if isinstance(value, tuple) else (value,) for value in self), strict=True))
        return " ".join(f"--{flag} {' '.join(map(str, words))}" for flag, words in values.items() if any(words))


DEFAULT_READ_OPTIONS = ReadOptions()


def parse_tile(value: int | str | None) -> int | None:
    if value is not None and (not str(value).isdecimal() or (int(value) and int(value) not in TILE_SIZES)):
        raise UsageError(f"--tile cannot be {value!r}: expected {TILE_SIZES[0]} to {TILE_SIZES[-1]:,} pixels")
    return None if value is None else int(value)


def parse_frame_interval(value: float | str | None) -> float | None:
    if value is None:
        return None
    with suppress(TypeError, ValueError):
        if (seconds := float(value)) == 0 or MIN_FRAME_INTERVAL <= seconds < math.inf:
            return seconds
    raise UsageError(f"--frame-interval cannot be {value!r}: expected at least {MIN_FRAME_INTERVAL} seconds")


def _parse_labels(labels: LabelsArgument) -> str | tuple[str, ...] | None:
    keywords = FROM_DIRECTORIES, NONE
    values = filter(None, [labels] if isinstance(labels, str | Path) else labels or ())
    names = tuple(
        dict.fromkeys(str(v if v in keywords or is_url(v) else Path(v).expanduser().absolute()) for v in values)
    )
    if len(names) > 1 and (keyword := next((name for name in names if name in keywords), None)):
        raise UsageError(f"--labels {keyword} cannot be combined with other values: pass it alone, or only tables")
    return names if len(names) > 1 else next(iter(names), None)


def _parse_globs(globs: str | Sequence[str] | None) -> tuple[str, ...] | None:
    return tuple(map(str, [globs] if isinstance(globs, str) else globs)) if globs else None


def compile_globs(globs: tuple[str, ...] | None) -> re.Pattern[str] | None:
    """A glob matches any consecutive components of a path, or only its first components if it starts with a slash."""
    patterns = []
    for glob in globs or ():
        prefix = "" if glob.startswith(("/", "./")) else "(?:.*/)?"
        glob = glob.removeprefix("./").strip("/").replace("**/", "*")
        patterns += [prefix + fnmatch.translate(glob), prefix + fnmatch.translate(f"{glob}/*")]
    return re.compile("|".join(patterns)) if patterns else None
