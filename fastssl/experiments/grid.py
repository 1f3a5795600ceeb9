"""Parse a table's TOML file, and resolve the training options of its cells."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from fastssl.config import recipes
from fastssl.config.conditions import find_inactive_options
from fastssl.config.errors import format_unknown_option
from fastssl.config.train_config import OPTION_FIELDS, TrainConfig
from fastssl.config.user_options import check_flags
from fastssl.experiments import TABLE_NAMES, TABLES_DIRECTORY
from fastssl.runs import arguments
from fastssl_pipelines.utils.errors import UsageError, format_suggestion

# These reset a recipe to plain BYOL or SimCLR, so that a cell has only the extensions that its table lists.
BASE_OPTIONS = {
    "branches": 1,
    "decays": None,
    "tau_spread": 2,
    "pairing": "all",
    "loss": "cosine",
    "mix": "none",
    "simclr_views": 2,
    "turn_weight": 0,
    "geo": "none",
    "geo_weight": 1,
}
# Safe in a file name, a Markdown table and a spreadsheet.
AxisLabel = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]


class _OptionLayer(BaseModel):
    """A TOML section in which every key that is not a field is a training option."""

    model_config = ConfigDict(extra="allow")

    @property
    def options(self) -> dict[str, Any]:
        return {key.replace("-", "_"): value for key, value in (self.model_extra or {}).items()}

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if unknown := self.options.keys() - OPTION_FIELDS.keys():
            known = [*OPTION_FIELDS, *type(self).model_fields]
            raise ValueError(format_unknown_option(min(unknown), min(unknown), known))
        return self


class RowSpec(_OptionLayer):
    paper: list[float] | None = None  # the published accuracy in each column
    baseline: str | None = None  # the row to compare with, by default the first


class ColumnSpec(_OptionLayer):
    equal_compute: bool = False


class ExperimentSpec(_OptionLayer):
    title: str = ""
    recipe: str = recipes.BASE_RECIPE
    seeds: PositiveInt = 3
    panels: Literal["columns", "rows"] = "columns"
    confusion: bool = False
    rows: Annotated[dict[AxisLabel, RowSpec], Field(min_length=1)]
    columns: Annotated[dict[AxisLabel, ColumnSpec], Field(min_length=1)] = {"all": ColumnSpec()}

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        for name, row in self.rows.items():
            if row.baseline not in (None, *self.rows):
                raise ValueError(f"baseline {row.baseline!r} of row {name} is not one of {', '.join(self.rows)}")
            if row.paper is not None and len(row.paper) != len(self.columns):
                raise ValueError(f"`paper` of row {name} has {len(row.paper)} values: expected {len(self.columns)}")
        return self


class Cell(NamedTuple):
    row: str
    column: str

    def __str__(self) -> str:
        return f"{self.row}/{self.column}"


class ExperimentGrid:
    """The cells of a table, with the user's recipe and option overrides."""

    def __init__(self, table: str | Path, recipe: str | Path | None, overrides: dict[str, Any]) -> None:
        path = TABLES_DIRECTORY / f"{table}.toml" if table in TABLE_NAMES else Path(table).expanduser()
        if not path.is_file():
            expected = f": expected a TOML file or one of {', '.join(TABLE_NAMES)}"
            raise UsageError(f"unknown table {str(table)!r}{format_suggestion(str(table), TABLE_NAMES) or expected}")
        try:
            self.spec = spec = ExperimentSpec(**recipes.read_toml(path))
        except ValidationError as error:
            details = error.errors()[0]
            location = f" at {'.'.join(map(str, details['loc']))}" if details["loc"] else ""
            raise UsageError(f"{path} is invalid{location}: {details['msg'].removeprefix('Value error, ')}") from None
        self.name = path.stem
        is_builtin = spec.recipe in recipes.RECIPE_NAMES
        self.default_recipe = spec.recipe if is_builtin else path.parent / Path(spec.recipe).expanduser()
        self.recipe = recipe or self.default_recipe
        self.overrides = {name: value for name, value in overrides.items() if value is not None}
        self.cells = [Cell(row, column) for column in spec.columns for row in spec.rows]

    def _get_option_layers(self, cell: Cell) -> list[dict[str, Any]]:
        spec = self.spec
        return [BASE_OPTIONS, spec.options, spec.columns[cell.column].options, spec.rows[cell.row].options]

    def get_init_defaults(self, cell: Cell) -> dict[str, Any]:
        """Return the options that `cell` inherits from its --init weights, as in `train`."""
        layers = (*self._get_option_layers(cell), self.overrides)
        options = {name: value for layer in layers for name, value in layer.items() if value is not None}
        return arguments.get_init_defaults(self.recipe, options)

    def resolve_cell(self, cell: Cell) -> TrainConfig:
        try:
            layers = (*self._get_option_layers(cell), self.get_init_defaults(cell))
            return recipes.load_recipe(self.recipe, *layers, **self.overrides)
        except UsageError as error:
            raise UsageError(f"in the cell {cell}, {error}") from None

    def resolve_reference(self, cell: Cell) -> TrainConfig:
        """Return the configuration of `cell` as the table defines it, without the user's overrides."""
        reference = copy.copy(self)
        reference.recipe, reference.overrides = self.default_recipe, {}
        return reference.resolve_cell(cell)

    def get_baseline(self, cell: Cell) -> Cell:
        return cell._replace(row=self.spec.rows[cell.row].baseline or next(iter(self.spec.rows)))

    def get_published_accuracy(self, cell: Cell) -> float | None:
        accuracies = self.spec.rows[cell.row].paper
        return accuracies[list(self.spec.columns).index(cell.column)] if accuracies else None

    def select_cells(self, patterns: Sequence[str]) -> list[Cell]:
        """Return the cells whose row, column or ROW/COLUMN matches one of the glob `patterns`."""
        selected: set[Cell] = set()
        for pattern in patterns:
            matches = {cell for cell in self.cells if any(fnmatchcase(name, pattern) for name in (*cell, str(cell)))}
            if not matches:
                rows, columns = ", ".join(self.spec.rows), ", ".join(self.spec.columns)
                raise UsageError(f"--cells {pattern!r} matches no cell: the rows are {rows}; the columns are {columns}")
            selected |= matches
        return [cell for cell in self.cells if cell in selected]

    def add_baselines(self, cells: list[Cell]) -> list[Cell]:
        """Return `cells` and their baselines. Reject overrides that affect none of them, or make two identical."""
        required = {*cells, *map(self.get_baseline, cells)}
        configs = {cell: self.resolve_cell(cell) for cell in self.cells if cell in required}
        for name, value in self.overrides.items():
            if all(find_inactive_options(config, [name]) for config in configs.values()):
                check_flags(next(iter(configs.values())), {name: value})
        cells_by_config: dict[TrainConfig, Cell] = {}
        for cell, config in configs.items():
            first = cells_by_config.setdefault(config, cell)
            if first != cell and self.resolve_reference(first) != self.resolve_reference(cell):
                raise UsageError(f"these flags make {first} and {cell} identical: remove one, or select with --cells")
        return list(configs)
