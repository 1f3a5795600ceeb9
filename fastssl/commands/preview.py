"""Draw the augmented views that training would use."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common
from fastssl.config.schema import AUGMENTATION_OPTIONS, DataConfig

# The other training options have no effect here. They are accepted so that a `train` command line can be reused.
LISTED_OPTIONS = {
    *DataConfig.model_fields,
    *AUGMENTATION_OPTIONS,
    *("branches", "simclr_views", "local_crops", "local_scale", "local_area", "seed"),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE.png", required=True, help="Output image.")
    common.add_overwrite(parser)
    common.add_training_options(parser, LISTED_OPTIONS)


def run_command(**options: Any) -> None:
    common.print_lines(f"Wrote {fastssl.preview(**options)}")
