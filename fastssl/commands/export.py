"""Export a backbone, or a fine-tuned model, for use without fastssl."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model(parser)
    help_text = "A .safetensors, .pt or .onnx file, or a directory for timm or transformers and the Hugging Face Hub."
    parser.add_argument("--out", metavar="PATH", required=True, help=help_text)
    help_text = "Write in the layout of this checkpoint file, `hf-hub:` repository or `local-dir:` directory."
    parser.add_argument("--like", metavar="MODEL", help=help_text)
    common.add_overwrite(parser)


def run_command(**options: Any) -> None:
    print(f"# Exported. To use it:\n{fastssl.export(**options)}", end="")
