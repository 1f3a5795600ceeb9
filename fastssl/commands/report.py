"""Write an HTML report on the features of runs or pretrained models."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="model", help=common.MODEL_HELP)
    common.add_data(parser, "Images to run pretrained models on. Default: the runs' data.")
    common.add_config_options(parser, *common.LAYOUT_OPTIONS)
    common.add_size(parser)
    help_text = "Output file. Default: the run's report.html, or comparison.html for several models."
    parser.add_argument("--out", metavar="FILE.html", help=help_text)
    common.add_overwrite(parser)


def run_command(models: list[str], **options: Any) -> None:
    common.print_lines(f"Wrote {fastssl.report(*models, **options)}")
