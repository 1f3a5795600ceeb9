"""The combined annotations of all tables of a source."""

from dataclasses import dataclass, field

from fastssl_pipelines.sources.samples import Label


@dataclass
class TableAnnotations:
    """Labels, splits and group keys by file index, and the messages for the user."""

    labels: dict[int, Label] = field(default_factory=dict)
    splits: dict[int, tuple[str, str]] = field(default_factory=dict)  # the split, and the path of its table
    groups: dict[int, tuple[str, ...]] = field(default_factory=dict)
    label_tables: list[str] = field(default_factory=list)
    is_column_inferred: bool = False  # the label column's name has no label word
    is_explicit: bool = False  # the labels are from the --labels table
    is_fallback: bool = False  # the labels are from a table with a nonstandard name
    ambiguities: list[str] = field(default_factory=list)  # errors, unless the caller needs no labels or splits
    label_ambiguities: list[str] = field(default_factory=list)  # only notes if anything else provides labels
    notes: list[str] = field(default_factory=list)
