"""Check the device, the kernels and the installed extras."""

import sys
from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_device(parser)


def run_command(**options: Any) -> None:
    sys.exit(0 if fastssl.doctor(**options) else 1)
