"""Train a backbone, or resume a run."""

import json
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from typing import Any

import fastssl
from fastssl.commands import common
from fastssl.runtime.signals import stop_on_launcher_exit

EXAMPLES = """examples:
  fastssl train --data ./photos --init pretrained --out runs/adapted
  fastssl train --data ./photos --init pretrained --teacher dinov2 --size 96
  fastssl train --data cifar10 --branches 3 --geo affine --minutes 5
  fastssl train --out runs/adapted    # resume"""


def add_arguments(parser: ArgumentParser) -> None:
    common.add_help_all(parser)
    help_text = "Run directory or URL. An existing run resumes with its options. Default: a new directory in runs/."
    parser.add_argument("--out", metavar="RUN", help=help_text)
    parser.add_argument("--as-json", type=json.loads, help=SUPPRESS)  # options for the workers that --devices launches
    common.add_training_options(parser)
    parser.description = f"{__doc__}\n\n{EXAMPLES}"
    parser.formatter_class = RawDescriptionHelpFormatter


def run_command(**options: Any) -> None:
    from fastssl.runs.arguments import TrainArguments, resolve_config

    stop_on_launcher_exit()
    options |= options.pop("as_json", {})
    recipe, out = options.pop("recipe", None), options.pop("out", None)
    if "loss_references" in options:
        from fastssl.training.launch import import_losses

        options = import_losses(options)
    else:
        resolve_config(TrainArguments.parse(recipe, out, options))  # rejects invalid options before torch is imported
    fastssl.train(recipe, out, **options)
