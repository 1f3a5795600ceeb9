"""`fastssl reproduce`: grids of training runs, defined by the TOML files in tables/."""

from pathlib import Path

TABLES_DIRECTORY = Path(__file__).with_name("tables")
TABLE_NAMES = sorted(path.stem for path in TABLES_DIRECTORY.glob("*.toml"))
