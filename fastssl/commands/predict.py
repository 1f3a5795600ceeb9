"""Classify images from a few labelled ones, or run a fine-tuned run or a saved model."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common
from fastssl_pipelines.utils.errors import format_truncated_list

MAX_LISTED_CLASSES = 12


def add_arguments(parser: ArgumentParser) -> None:
    common.add_curation_arguments(
        parser, "each image's name, label, confidence and is_outlier; for a segmenter, a directory of masks"
    )
    common.add_labeled(parser, "Labelled images to fit the classifier on")
    parser.add_argument("--save", metavar="FILE", help="Also save the classifier, as .safetensors, .pt or .onnx.")
    common.add_embedding_options(parser, "int8, or fp32 for a model with its own head")


def run_command(**options: Any) -> None:
    result = fastssl.predict(**options)
    class_counts = [f"{name} ({count:,})" for name, count in sorted(result.counts.items(), key=lambda item: -item[1])]
    common.print_lines(result.summary, f"Labels: {format_truncated_list(class_counts, MAX_LISTED_CLASSES)}")
    if result.suspects:
        print(f"{len(result.suspects):,} label(s) may be wrong:")
    for name, label, prediction, confidence in result.suspects:
        common.print_lines(f"  {name} is labelled {label}, but predicted as {prediction} ({confidence:.0%})")
    common.print_output_paths(options)
    if result.usage:
        print(f"# To use the classifier:\n{result.usage}", end="")
