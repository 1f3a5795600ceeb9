"""Find and locate defects, given only normal images."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model(parser)
    parser.add_argument("source", help="Images to score, in any form that `embed` reads.")
    parser.add_argument("--normal", metavar="IMAGES", required=True, help="Images without defects, unfiltered.")
    out_help = "Output file, with each image's name, score and is_anomaly."
    parser.add_argument("--out", metavar="FILE.csv", required=True, help=out_help)
    parser.add_argument("--heatmaps", metavar="DIRECTORY", help="Also write each image's heat map, as NAME.png.")
    rate_help = "Fraction of new normal images that may be flagged. Default: 0.05."
    parser.add_argument("--false-alarm-rate", type=float, metavar="X", help=rate_help)
    common.add_embedding_options(parser, "fp32")


def run_command(**options: Any) -> None:
    common.print_lines(fastssl.anomalies(**options).summary)
    common.print_output_paths(options)
