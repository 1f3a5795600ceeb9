"""The configuration of a run: one section for each part of the trainer. Flags, recipes and files list it flat."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import model_validator

from fastssl.config import schema
from fastssl.config.conditions import check_required_defaults
from fastssl.config.schema import BaseConfig
from fastssl_pipelines.utils.errors import UsageError

MAX_SMALL_IMAGE_SIZE = 64  # up to this size, the published CIFAR and Tiny ImageNet recipes change the stem and the blur
BLUR_PROBABILITY = 0.5  # as in SimCLR
VIEW_SIZE_PER_BLUR_RADIUS = 20  # SimCLR's kernel spans 10% of the view
MAX_BATCH_PIXELS = 128 * 224**2  # four views of such a batch take the memory of BYOL's two at batch size 256
MIN_STEPS_PER_EPOCH = 16
MIN_FITTED_BATCH_SIZE = 32


class TrainConfig(BaseConfig):
    """Validated training options. Defaults that depend on the data are None until `resolve_defaults`."""

    dataset: schema.DataConfig
    model: schema.BackboneConfig
    objective: schema.MethodConfig
    distillation: schema.TeacherConfig
    geometry: schema.GeometryConfig
    dense: schema.DenseConfig
    views: schema.ViewConfig
    schedule: schema.ScheduleConfig
    optimizer: schema.OptimizerConfig
    system: schema.SystemConfig

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        check_required_defaults(self)
        objective = self.objective
        if objective.method_spec.needs_teacher and not self.distillation.teacher:
            raise ValueError(f"--method {objective.method} learns only from teachers: add --teacher")
        if self.geometry.geo_modules > objective.view_count - objective.mixed_view_count:
            raise ValueError("--geo-modules 2 needs two unmixed views: add --mix none, or more --branches")
        return self

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Validate flat `options`, named as in recipes. Raises pydantic's ValidationError."""
        sections: dict[str, Any] = {section: {} for section in cls.model_fields}
        for name, value in options.items():
            sections[SECTION_BY_OPTION.get(name, "dataset")][name] = value  # any section rejects an unknown name
        return cls(**sections)

    def to_options(self, **dump_arguments: Any) -> dict[str, Any]:
        """Return the flat options. `dump_arguments` are those of `model_dump`, applied to each section."""
        return {name: value for _, section in self for name, value in section.model_dump(**dump_arguments).items()}

    def get_option(self, name: str) -> Any:
        return getattr(getattr(self, SECTION_BY_OPTION[name]), name)

    def get_section[Section: BaseConfig](self, section_class: type[Section]) -> Section:
        return next(section for _, section in self if isinstance(section, section_class))

    def replace(self, **options: Any) -> Self:
        """Return a validated copy with the flat `options` changed."""
        return self.from_options(self.to_options() | options)

    def resolve_defaults(self, image_size: int, patch_size: int = 1) -> "ResolvedConfig":
        """Fill in the defaults that depend on `image_size`, the data's shorter edge. Sizes become whole patches."""
        views = self.views
        default_size = (self.model.init == "pretrained" and views.pretrained_size) or image_size
        size = schema.round_view_size(views.size or min(default_size, views.max_size), patch_size)
        scales = tuple(min(scale, (views.max_side or size) / size) for scale in views.scales)
        is_blurred = size > MAX_SMALL_IMAGE_SIZE or self.objective.method_spec.blurs_small_views
        defaults = {
            "blur": BLUR_PROBABILITY if is_blurred else 0.0,
            "blur_radius": max(1, round(size * min(scales)) // VIEW_SIZE_PER_BLUR_RADIUS),
            "decays": self.objective.target_decays or None,
        }
        options = defaults | self.to_options(exclude_none=True) | {"size": size, "scales": scales}
        resolved = ResolvedConfig.from_options(options)
        min_size = min(resolved.views.get_view_sizes(patch_size))
        if views.blur_radius and views.blur_radius >= min_size:
            raise UsageError(f"--blur-radius {views.blur_radius} does not fit a {min_size} px view: lower it")
        return resolved

    @property
    def has_distillation_loss(self) -> bool:
        """Whether the student predicts the teachers' features. A supervised method uses them for pseudo-labels."""
        return bool(self.distillation.teacher) and not self.objective.method_spec.is_supervised

    @property
    def has_dense_loss(self) -> bool:
        """Whether --dense-weight activates a built-in loss on the feature map, if the backbone has one."""
        has_target = self.has_distillation_loss or self.geometry.warp_config
        return bool(self.dense.dense_weight and has_target and not self.model.patch_drop)

    def get_batch_multiple(self, world_size: int) -> int:
        """Return what the batch size must be a multiple of: ranks get equal parts, and mixed pairs stay on one rank."""
        return 2 * world_size if world_size > 1 and self.objective.mix != "none" else world_size


class ResolvedConfig(TrainConfig):
    """A `TrainConfig` whose view size, blur probability and blur radius are set."""

    views: schema.ResolvedViewConfig

    def fit_batch_size(self, image_count: int, world_size: int = 1) -> Self:
        """Apply --fit-batch, and limit the batch size to the `image_count` training images."""
        batch_size = self.schedule.batch_size
        if self.schedule.fit_batch:
            max_batch_size = min(MAX_BATCH_PIXELS / self.views.size**2, image_count / MIN_STEPS_PER_EPOCH)
            while batch_size > max(max_batch_size, MIN_FITTED_BATCH_SIZE):
                batch_size //= 2
        if self.schedule.fit_batch or batch_size > image_count:
            batch_size = min(batch_size, image_count)
            batch_size -= batch_size % self.get_batch_multiple(world_size)
        check_batch_size(batch_size, self.get_batch_multiple(world_size), world_size)
        return self.replace(batch_size=batch_size, fit_batch=False)


def check_batch_size(batch_size: int, multiple: int, world_size: int) -> None:
    if batch_size % multiple or batch_size < 2 * world_size:
        raise UsageError(
            f"a batch of {batch_size} does not split over {world_size} processes: "
            f"use a multiple of {multiple}, at least {2 * world_size}"
        )


_SECTION_CLASSES: dict[str, Any] = {name: field.annotation for name, field in TrainConfig.model_fields.items()}
SECTION_BY_OPTION = {option: name for name, section in _SECTION_CLASSES.items() for option in section.model_fields}
OPTION_FIELDS = {option: _SECTION_CLASSES[name].model_fields[option] for option, name in SECTION_BY_OPTION.items()}
