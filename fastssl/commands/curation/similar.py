"""Find each image's nearest neighbours, such as near-duplicates or leaks between two sets."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_curation_arguments(parser, "the columns name, other and similarity, most similar pair first")
    parser.add_argument("--to", metavar="IMAGES", help="Images to search, unfiltered. Default: the source itself.")
    parser.add_argument("--count", type=int, metavar="N", help="Number of neighbours per image. Default: 5.")
    parser.add_argument("--above", type=float, metavar="X", help="Minimum similarity of a reported pair.")
    common.add_embedding_options(parser)


def run_command(**options: Any) -> None:
    fastssl.similar(**options)
    common.print_output_paths(options)
