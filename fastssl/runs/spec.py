"""`RunSpec`, the complete description of a run, which is stored as run.json."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from fastssl.config.backbone_spec import BackboneSpec
from fastssl.config.schema import SystemConfig
from fastssl.config.task_spec import TaskSpec
from fastssl.config.train_config import ResolvedConfig, TrainConfig
from fastssl_pipelines.decoding.intensity import IntensityBounds, IntensityRange
from fastssl_pipelines.preparation.spec import ModelInputSpec
from fastssl_pipelines.sources.read_options import ReadOptions

FORMAT_VERSION = 3
MUTABLE_OPTIONS = {*SystemConfig.model_fields, "blend", "teacher"}
"""The options that may change when a run resumes. A teacher may change its path, but not its weights."""

_StoredConfig = Annotated[
    ResolvedConfig,
    BeforeValidator(lambda value: ResolvedConfig.from_options(value) if isinstance(value, dict) else value),
    PlainSerializer(TrainConfig.to_options),
]


class _StoredModel(BaseModel):
    """A field's alias is its key in run.json."""

    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)


class TeacherSpec(_StoredModel):
    name: str
    size: int
    feature_dim: int = Field(alias="width")
    model_hash: str = Field(alias="digest")
    """The hash of its weights and preprocessing, which keys its cached features."""
    grid_shape: tuple[int, ...] = ()
    """The (height, width, channels) of each image's cached grid, or () without dense distillation."""
    reuses_features: bool = False
    """Whether its cached outputs for the same images in other data sets are copied instead of computed."""
    projection: str = ""
    """The base64 principal axes of those reused grids. If it is empty, they are fitted to the run's data."""


class ShardOrder(_StoredModel):
    """The sample order of data that does not fit: see `WindowedBatchSampler`."""

    window_size: int
    layout_hash: int
    """A checksum of each shard's image count, which `data_hash` excludes."""


class RunSpec(_StoredModel):
    """Together with the initial weights, it determines every step of a run."""

    format_version: int = FORMAT_VERSION
    config: _StoredConfig = Field(alias="settings")
    recipe: str | None = None
    """The built-in recipe that `config` came from, if any."""
    backbone: BackboneSpec
    teachers: list[TeacherSpec] = []
    task: TaskSpec | None = Field(None, exclude_if=lambda task: task is None)
    """What the head of a fine-tuned run predicts. None for any other run."""
    step_count: int = Field(alias="steps")
    inherited_splits: str = ""
    """The encoded split that each image had in the --init run, without which the data cannot be prepared again."""
    data_hash: str = Field(alias="data_identity")
    mask_hash: str = Field("", exclude_if=lambda mask_hash: not mask_hash)
    """The hash of the masks that a segmenter trains on, which `data_hash` excludes."""
    data_directory: str = Field(alias="data_folder")
    shard_order: ShardOrder | None = Field(None, exclude_if=lambda order: order is None)
    """None if each epoch permutes all samples."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_rgb: bool = Field(True, alias="colour")
    intensity_range: IntensityBounds | None = Field(alias="levels")
    """The values of high-bit-depth images that map to 0 and 255, or None for 8-bit data."""
    selected_channels: tuple[int, ...] | None = Field(None, alias="picked_bands")
    """The --bands with which the data was prepared, counted from 1. Likewise `axes` and `tile`."""
    axes: str | None = None
    tile: int | None = None
    center_crop: bool = False
    """Whether teacher targets and fallback crops use the centre of an image, as in formats 1 and 2."""
    environment: dict[str, str] = {}

    @property
    def image_size(self) -> int:
        return self.config.views.size

    @property
    def channel_count(self) -> int:
        return len(self.mean)

    @property
    def input_spec(self) -> ModelInputSpec:
        read_options = ReadOptions(bands=self.selected_channels, axes=self.axes, tile=self.tile)
        return ModelInputSpec(read_options, self.intensity_range and IntensityRange(*self.intensity_range))

    def replace_options(self, **options: Any) -> Self:
        """Return a copy whose `config` has the flat `options` changed, and is validated."""
        return self.model_copy(update={"config": self.config.replace(**options)})

    def is_same_run(self, other: "RunSpec") -> bool:
        first, second = (
            (spec.config.to_options(exclude=MUTABLE_OPTIONS), spec.data_hash, [t.model_hash for t in spec.teachers])
            for spec in (self, other)
        )
        return first == second
