"""Train a classifier or a segmenter from a pretrained model or a run."""

from argparse import ArgumentParser
from typing import Any

import fastssl
from fastssl.commands import common
from fastssl.config.methods import SUPERVISED_METHODS
from fastssl.config.schema import BackboneConfig, DataConfig, OptimizerConfig, ScheduleConfig, SystemConfig, ViewConfig

SECTIONS = (DataConfig, BackboneConfig, ViewConfig, ScheduleConfig, OptimizerConfig, SystemConfig)
LISTED_OPTIONS = (*common.LAYOUT_OPTIONS, *common.MASK_OPTIONS, "domain", "minutes", "device", "devices")
DECLARED_OPTIONS = ("data", "init", "backbone", "size")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help=common.MODEL_HELP)
    common.add_data(parser, "Images with labels or masks, in any form that `prepare` reads.", required=True)
    help_text = "Run directory. An existing run resumes. Default: a new directory in runs/."
    parser.add_argument("--out", metavar="RUN", help=help_text)
    help_text = "What to predict. Default: segmentation if the data has masks."
    parser.add_argument("--task", choices=list(SUPERVISED_METHODS), help=help_text)
    parser.add_argument("--size", metavar="N", help="Input size in pixels. Default: a run's own, or else 224.")
    common.add_backbone(parser)
    help_text = (
        "A model that labels a classifier's unlabelled images, or `none`. Default: dinov2, if most have no label."
    )
    parser.add_argument("--teacher", nargs="+", metavar="MODEL", help=help_text)
    parser.add_argument("--recipe", metavar="FILE", help='A TOML file of options, with `base = "finetune"`.')
    names = [name for section in SECTIONS for name in section.model_fields if name not in DECLARED_OPTIONS]
    common.add_config_options(parser, *names, "teacher_size", listed=LISTED_OPTIONS)
    parser.epilog = "The data, backbone, augmentation, schedule, optimiser and system options of `train` apply too."


def run_command(**options: Any) -> None:
    fastssl.finetune(**options)
