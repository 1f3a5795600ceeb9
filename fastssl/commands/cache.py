"""List or remove cached data sets, downloads and embeddings."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    help_text = "Entries to remove, by their listed names. A source removes all of its prepared versions."
    parser.add_argument("--remove", nargs="+", action="extend", metavar="NAME", help=help_text)


def run_command(**options: Any) -> None:
    from rich.filesize import decimal

    from fastssl_pipelines.utils.cache_paths import get_cache_root

    entries = fastssl.cache(**options)
    name_width = max((len(entry.name) for entry in entries), default=0)
    rows = (f"{decimal(entry.size):>10}  {entry.name:{name_width}}  {entry.description}".rstrip() for entry in entries)
    total_size = decimal(sum(entry.size for entry in entries))
    summary = f"Removed {total_size}" if "remove" in options else f"{total_size} in all, under {get_cache_root()}"
    common.print_lines(*rows, summary)
