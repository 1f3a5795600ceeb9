"""The conditions under which each training option has an effect. An option that is not listed always has one."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX
from fastssl.config.errors import format_flag
from fastssl.config.methods import DISTILLATION_ONLY, METHODS, SEGMENTATION
from fastssl.config.model_names import is_run_path

if TYPE_CHECKING:
    from fastssl.config.train_config import TrainConfig


class RunContext(NamedTuple):
    """What the config does not determine. None means not known yet, and then satisfies every condition."""

    is_distributed: bool | None = None
    has_batch_norm: bool | None = None
    is_resnet: bool | None = None
    has_feature_map: bool | None = None
    is_rgb: bool | None = None
    has_color: bool | None = None
    blur_probability: float | None = None


class Condition(NamedTuple):
    options: tuple[str, ...]
    is_active: Callable[["TrainConfig", RunContext], object]
    reason: str
    """Completes "--OPTION does nothing ...". It is formatted with the options and `title`, the method's title."""
    fix: str = ""
    requires_default: bool = False
    """Whether `TrainConfig` rejects a non-default value from any source, including recipes."""

    def format_error(self, config: "TrainConfig", option: str, origin: str = "") -> str:
        """`origin` is the recipe file that set `option`, or empty for a flag."""
        value = config.get_option(option)
        values = value if isinstance(value, tuple) else (value,)
        received = " ".join(str(item).removesuffix(".0") for item in values)
        name = f"{option} in recipe {origin}" if origin else format_flag(option)
        reason = self.reason.format(title=config.objective.method_spec.title, **config.to_options())
        return f"{name} does nothing {reason} (received {received}): remove it" + (self.fix and f", or {self.fix}")


def _get_method_conditions() -> Iterator[Condition]:
    for option in dict.fromkeys(option for method in METHODS.values() for option in method.options):
        names = [name for name, method in METHODS.items() if option in method.options]
        yield Condition(
            (option,),
            lambda config, _, names=names: config.objective.method in names,  # type: ignore[misc]
            "in {title}",
            f"use --method {' or '.join(names)}",
            requires_default=True,
        )


# An option must satisfy every condition that lists it. The first unsatisfied one is reported.
CONDITIONS = (
    # Method
    Condition(
        ("branches", "decays", "pairing", "fold_targets", "fp8_targets"),
        lambda config, _: config.objective.method_spec.has_targets,
        "because {title} has no target networks",
        "use --method byol or dino",
        requires_default=True,
    ),
    Condition(
        ("tau", "tau_spread"),
        lambda config, _: config.objective.method_spec.has_targets,
        "because {title} has no target networks",
        "use --method byol or dino",
    ),
    *_get_method_conditions(),
    Condition(
        ("loss",), lambda config, _: config.objective.method_spec.has_loss_choice, "in {title}", "use --method byol"
    ),
    Condition(
        ("fold_targets", "fp8_targets"),
        lambda config, _: config.objective.branches,
        "with --branches 0",
        "use --branches 1",
        requires_default=True,
    ),
    Condition(("tau", "decays"), lambda config, _: config.objective.branches, "with --branches 0", "use --branches 1"),
    Condition(
        ("tau_spread", "pairing"),
        lambda config, _: config.objective.branches > 1,
        "with --branches {branches}",
        "use --branches 2 or more",
    ),
    Condition(("tau", "tau_spread"), lambda config, _: not config.objective.decays, "with --decays", "remove --decays"),
    Condition(
        ("pairing",),
        lambda config, _: len(set(config.objective.target_decays)) > 1,
        "because all target networks have the same decay",
        "add --tau-spread 2",
    ),
    Condition(
        ("temperature",),
        lambda config, _: config.objective.method_spec.has_temperature,
        "in {title}",
        "use --method byol, simclr or dino",
    ),
    Condition(
        ("temperature",),
        lambda config, _: not config.objective.method_spec.has_loss_choice or config.objective.loss == "contrastive",
        "with --loss {loss}",
        "use --loss contrastive",
    ),
    Condition(
        ("hidden", "projection", "geo_input"),
        lambda config, _: config.objective.method != DISTILLATION_ONLY,
        "because training from teachers alone has no projector",
        "add a --method",
    ),
    Condition(
        ("projection",), lambda config, _: config.objective.hidden, "with --hidden 0", "add a projector with --hidden"
    ),
    Condition(
        ("local_scale", "local_area"),
        lambda config, _: config.objective.local_crops,
        "with --local-crops 0",
        "use --local-crops 1 or more",
    ),
    Condition(
        ("hidden", "projection", "geo_input", "teacher_weight", "teacher_hidden"),
        lambda config, _: not config.objective.method_spec.is_supervised,
        "in {title}",
    ),
    # Teachers and initial weights
    Condition(
        ("teacher",),
        lambda config, _: config.objective.method != SEGMENTATION,
        "in {title}, which trains only on images with masks",
        "distil it first, with `fastssl train --teacher`",
        requires_default=True,
    ),
    Condition(
        ("teacher_size", "teacher_weight", "teacher_hidden"),
        lambda config, _: config.distillation.teacher,
        "without a teacher",
        "add --teacher",
    ),
    Condition(
        ("teacher_size",),
        lambda config, _: not all(map(is_run_path, config.distillation.teacher)),
        "because a run that is a teacher keeps its own image size",
    ),
    Condition(
        ("blend",),
        lambda config, _: config.model.init or config.model.backbone.startswith(CUSTOM_MODULE_PREFIX),
        "without initial weights",
        "add --init",
    ),
    Condition(
        ("transformer_rate", "pretrained_size"),
        lambda config, _: config.model.init,
        "without initial weights",
        "add --init",
    ),
    # Backbone
    Condition(
        ("transformer_rate",),
        lambda _, context: context.has_batch_norm is not True,
        "because {backbone} has batch normalisation",
        "use --backbone-rate",
    ),
    Condition(
        ("freeze_norms",),
        lambda _, context: context.has_batch_norm is not False,
        "because {backbone} has no batch normalisation",
    ),
    Condition(("stem",), lambda _, context: context.is_resnet is not False, "because {backbone} is not a timm ResNet"),
    # Geometry
    Condition(
        ("geo_component", "geo_loss", "geo_input", "geo_combine", "geo_modules"),
        lambda config, _: config.geometry.geo != "none",
        "without a warp",
        "add --geo affine",
        requires_default=True,
    ),
    Condition(
        ("geo_weight", "geo_target"),
        lambda config, _: config.geometry.geo != "none",
        "without a warp",
        "add --geo affine",
    ),
    Condition(
        ("geo_target",),
        lambda config, _: config.geometry.geo != "homography" or config.geometry.geo_target == "invariant",
        "because a homography is always regressed as a matrix",
        "use --geo affine",
    ),
    Condition(
        ("geo_combine",),
        lambda config, _: config.geometry.geo_target != "invariant",
        "because --geo-target invariant has no head",
        requires_default=True,
    ),
    Condition(
        ("distortion",),
        lambda config, _: config.geometry.geo == "homography",
        "with --geo {geo}",
        "use --geo homography",
    ),
    Condition(
        ("turn_weight",),
        lambda config, _: config.views.is_upright,
        "because the views are rotated or flipped vertically",
        "use --quarter-turns 0 --vertical-flip 0",
    ),
    # Dense losses. A weight of 0 asks for nothing, so it is always accepted.
    Condition(
        ("dense_weight",),
        lambda config, _: not (config.model.patch_drop and config.dense.dense_weight),
        "because --patch-drop leaves no complete feature map",
        "remove --patch-drop",
    ),
    Condition(
        ("dense_weight",),
        lambda config, _: config.has_dense_loss or not config.dense.dense_weight,
        "without a teacher or a warp",
        "add --teacher or --geo affine",
    ),
    Condition(
        ("dense_weight",),
        lambda config, context: context.has_feature_map is not False or not config.dense.dense_weight,
        "because {backbone} has no feature map",
    ),
    # Views
    Condition(
        ("max_size", "pretrained_size"), lambda config, _: not config.views.size, "with --size {size}", "remove --size"
    ),
    Condition(
        ("fit_sides",),
        lambda config, _: min(config.views.scales) < 1 or config.views.max_side or config.geometry.turn_weight,
        "because all views have the full size",
        "add --scales",
    ),
    Condition(
        ("blur_radius",),
        lambda config, context: 0 not in (config.views.blur, context.blur_probability),
        "because the blur probability is 0",
        "use --blur 0.5",
    ),
    Condition(("grey",), lambda _, context: context.is_rgb is not False, "because the channels are not RGB"),
    Condition(
        ("keep_highlights",), lambda _, context: context.has_color is not True, "because the images are in colour"
    ),
    # Length
    Condition(
        ("minutes", "budget", "epochs", "min_steps"),
        lambda config, _: not config.schedule.max_steps,
        "because --max-steps {max_steps} sets the length",
    ),
    Condition(
        ("budget", "epochs", "min_steps"),
        lambda config, _: not config.schedule.minutes,
        "because --minutes {minutes:g} sets the length",
    ),
    Condition(
        ("epochs", "min_steps"),
        lambda config, _: not config.schedule.budget,
        "because --budget {budget:g} sets the length",
    ),
    # Optimiser
    Condition(
        ("weight_decay",),
        lambda config, _: config.optimizer.optimiser != "muon",
        "with Muon, which keeps the norm of each matrix constant",
        "use --recipe byol or another --optimiser",
    ),
    Condition(
        ("trust", "clip"),
        lambda config, _: config.optimizer.optimiser == "lars",
        "with --optimiser {optimiser}",
        "use --recipe byol for LARS",
    ),
    # System. The other system options depend on the machine, and a script must be able to pass them on any machine.
    Condition(
        ("batch_norm",), lambda _, context: context.is_distributed is not False, "in a single process", "add --devices"
    ),
)
UNKNOWN_CONTEXT = RunContext()


def find_inactive_options(
    config: "TrainConfig", options: Iterable[str], context: RunContext = UNKNOWN_CONTEXT
) -> dict[str, Condition]:
    """Each of `options` that has no effect in `settings`, with the first condition that it does not satisfy."""
    names = set(options)
    inactive: dict[str, Condition] = {}
    for condition in CONDITIONS:
        if not names.isdisjoint(condition.options) and not condition.is_active(config, context):
            inactive |= {name: condition for name in condition.options if name in names and name not in inactive}
    return inactive


def check_required_defaults(config: "TrainConfig") -> None:
    """Raises ValueError for a non-default value of an inactive option whose condition has `requires_default`."""
    fields = {name: field for _, section in config for name, field in type(section).model_fields.items()}
    for condition in CONDITIONS:
        if condition.requires_default and not condition.is_active(config, UNKNOWN_CONTEXT):
            for name in condition.options:
                if config.get_option(name) != fields[name].default:
                    raise ValueError(condition.format_error(config, name))
