"""Select the images that are most useful to label."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_curation_arguments(parser, "the selected images' names, most useful first", "a page for labelling them")
    parser.add_argument("--count", type=int, metavar="N", required=True, help="Number of images to select.")
    common.add_labeled(parser, "Images that are already labelled")
    common.add_embedding_options(parser)


def run_command(**options: Any) -> None:
    fastssl.select(**options)
    common.print_output_paths(options)
    action = "label the images in the page, save the CSV file" if "page" in options else "fill in the column `label`"
    print(f"Next: {action}, and pass the file to `fastssl predict` as --labelled")
