"""Run an experiment from the papers, and compare the results with theirs."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common
from fastssl.experiments import TABLE_NAMES


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("table", metavar="experiment", help=f"A TOML file, or one of {', '.join(TABLE_NAMES)}.")
    common.add_help_all(parser)
    parser.add_argument("--cells", nargs="+", metavar="GLOB", help="Run only these rows, columns or ROW/COLUMN cells.")
    parser.add_argument("--seeds", type=int, metavar="N", help="Runs per cell, from --seed. Default: the experiment's.")
    parser.add_argument("--equal-compute", action="store_true", help="Match each baseline's number of forward passes.")
    parser.add_argument("--dry-run", action="store_true", help="List the runs and their cost, without training.")
    parser.add_argument("--out", metavar="DIR", help="Directory of the runs, results and plots. Default: reproduced.")
    common.add_overwrite(parser)
    common.add_training_options(parser, default_recipe="the experiment's")
    parser.usage = "%(prog)s experiment [options]"
    parser.epilog = "Flags override the experiment, which overrides its recipe or --recipe."


def run_command(**options: Any) -> None:
    common.print_lines(*str(fastssl.reproduce(**options)).splitlines())
