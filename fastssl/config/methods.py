"""The training methods, by name. Each one's heads and loss are in a module of `objectives.methods`."""

from typing import NamedTuple


class MethodSpec(NamedTuple):
    """What validating a config needs to know about a method, without importing torch."""

    title: str
    term: str
    """Its `LossTerm` subclass, as `module:Class`."""
    options: tuple[str, ...] = ()
    """The options that it accepts, of those that only some methods do."""
    has_targets: bool = False
    """Whether it supports EMA target networks."""
    needs_targets: bool = False
    """Whether it rejects --branches 0."""
    blurs_small_views: bool = True
    needs_teacher: bool = False
    has_temperature: bool = False
    has_loss_choice: bool = False
    """Whether --loss selects its loss. Only the contrastive one then has a temperature."""
    view_count: int = 2
    """The minimum number of global views."""
    is_supervised: bool = False
    needs_projector: bool = True
    """Whether it rejects --hidden 0."""


LOCAL_CROP_OPTIONS = ("local_crops", "local_scale", "local_area")
CUSTOM_METHOD = "custom"  # the value of `method` when it is a class, which the first of `losses` then describes
DISTILLATION_ONLY = "none"
CLASSIFICATION = "classification"
SEGMENTATION = "segmentation"

METHODS = {
    "byol": MethodSpec(
        "BYOL",
        "fastssl.objectives.methods.byol:ByolLoss",
        ("loss", "mix"),
        has_targets=True,
        blurs_small_views=False,
        has_temperature=True,
        has_loss_choice=True,
    ),
    "simclr": MethodSpec(
        "SimCLR",
        "fastssl.objectives.methods.simclr:SimClrLoss",
        ("loss", "simclr_views"),
        has_temperature=True,
        needs_projector=False,
    ),
    "dino": MethodSpec(
        "DINO",
        "fastssl.objectives.methods.dino:DinoLoss",
        ("prototypes", "teacher_temperature", *LOCAL_CROP_OPTIONS),
        has_targets=True,
        needs_targets=True,
        has_temperature=True,
        blurs_small_views=False,
    ),
    "vicreg": MethodSpec(
        "VICReg", "fastssl.objectives.methods.vicreg:VicRegLoss", ("vicreg_weights",), blurs_small_views=False
    ),
    "lejepa": MethodSpec(
        "LeJEPA",
        "fastssl.objectives.methods.lejepa:LeJepaLoss",
        ("sigreg_weight", *LOCAL_CROP_OPTIONS),
        blurs_small_views=False,
        view_count=4,
    ),
    DISTILLATION_ONLY: MethodSpec(
        "--method none",
        "fastssl.objectives.distillation:DistillationOnly",
        ("mix",),
        blurs_small_views=False,
        needs_teacher=True,
    ),
}
# `finetune` selects one of these.
SUPERVISED_METHODS = {
    name: MethodSpec(name, f"fastssl.objectives.methods.supervised:{term}", view_count=1, is_supervised=True)
    for name, term in {CLASSIFICATION: "ClassificationLoss", SEGMENTATION: "SegmentationLoss"}.items()
}
BUILTIN_METHODS = METHODS | SUPERVISED_METHODS
