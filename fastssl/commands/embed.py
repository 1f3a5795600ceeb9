"""Compute an embedding of each image."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model(parser)
    common.add_source(parser)
    help_text = "Output file, with the arrays `embeddings`, `names` and any `labels`."
    parser.add_argument("--out", metavar="FILE.npz", required=True, help=help_text)
    help_text = "Also write `feature_maps` [N, H, W, D] in float16, each of a whole image."
    parser.add_argument("--dense", action="store_true", help=help_text)
    common.add_embedding_options(parser)


def run_command(**options: Any) -> None:
    path = fastssl.embed(**options, all_ranks=common.is_torchrun_worker())
    if common.is_main_process():
        common.print_lines(f"Wrote {path}")
