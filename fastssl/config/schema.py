"""The training options. Each field defines a flag, a recipe key and a Python keyword.

A field's docstring is its help text, and a section's docstring is its heading in `--help`.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from fastssl.config.custom_losses import CustomLossSpec
from fastssl.config.domains import DOMAINS
from fastssl.config.methods import (
    BUILTIN_METHODS,
    CUSTOM_METHOD,
    DISTILLATION_ONLY,
    METHODS,
    SUPERVISED_METHODS,
    MethodSpec,
)
from fastssl.config.model_names import expand_alias, resolve_model_name
from fastssl_pipelines.decoding.axes import parse_axes
from fastssl_pipelines.decoding.bands import parse_band_selection
from fastssl_pipelines.sources.read_options import ReadOptions, parse_frame_interval, parse_tile
from fastssl_pipelines.sources.registry import format_source
from fastssl_pipelines.views.warp_config import WarpConfig


def _make_choice_validator(choices: Collection[str], *unlisted: str) -> AfterValidator:
    def validate_choice(name: str | None) -> str | None:
        if name not in (None, *unlisted, *choices):
            raise ValueError(f"choose one of {', '.join(choices)}")
        return name

    return AfterValidator(validate_choice)


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


def _parse_one_or_more(value: Any) -> Any:
    """A single value is stored as a string, however it was passed."""
    if not isinstance(value, list | tuple):
        return value
    if not value:
        raise ValueError("expected at least one value")
    names = [format_source(item) if isinstance(item, Path) else item for item in value]
    return names[0] if len(names) == 1 and isinstance(names[0], str) else names


def _resolve_model_names(value: Any) -> Any:
    models = [value] if isinstance(value, str | Path) else value
    if not isinstance(models, list | tuple):
        return value
    return [resolve_model_name(model) if isinstance(model, str | Path) and model else model for model in models]


# The upper bounds only keep step counts within int64 and learning rates within float32.
PositiveInt = Annotated[int, Field(ge=1, le=10**12)]
NonNegativeInt = Annotated[int, Field(ge=0, le=10**12)]
NonNegativeFloat = Annotated[float, Field(ge=0, le=1e30)]
PositiveFloat = Annotated[float, Field(gt=0, le=1e30)]
UnitFloat = Annotated[float, Field(ge=0, le=1)]
PositiveUnitFloat = Annotated[float, Field(gt=0, le=1)]
HueJitter = Annotated[float, Field(ge=0, le=0.5)]
ImageSize = Annotated[int, Field(ge=8, le=1024)]
OneOrMore = str | tuple[str, ...]
ClassName = Annotated[str, Field(coerce_numbers_to_str=True)]
Geo = Literal["none", "affine", "homography"]
Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
InferencePrecision = Literal[Precision, "int8"]
Probe = Literal["lbfgs", "adam", "calibrated"]
Switch = Literal["auto", "on", "off"]
Fusion = Literal["norm", "winograd", "frozen", "pooling"]
Experimental = Literal["statistics", "pointwise", "stem", "pooling", "muon", "copies", "overlap"]

MIN_VIEW_SIZE = 8


class BaseConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)


class DataConfig(BaseConfig):
    """Data"""

    data: Annotated[OneOrMore, BeforeValidator(_parse_one_or_more)] = "cifar10"
    """Training data: one or more built-in data sets, prepared directories, or sources that `prepare` reads."""
    classes: Annotated[tuple[ClassName, ...] | None, Field(min_length=2)] = None
    """Train and evaluate only on the classes with these names."""
    labels: Annotated[
        OneOrMore | None, BeforeValidator(_parse_one_or_more), Field(examples=["FILE", "folders", "none"])
    ] = None
    """Label source: annotation files (FILE, FILE:COLUMN, FILE:train=N), `folders` or `none`. Default: inferred."""
    include: tuple[str, ...] | None = None
    """Read only the files that match one of these globs."""
    exclude: tuple[str, ...] | None = None
    """Skip the files that match one of these globs."""
    groups: Annotated[
        str | None, Field(examples=["COLUMN", "folders", "DEPTH", "none"], coerce_numbers_to_str=True)
    ] = None
    """Key of related images, which stay in one split or fold. Default: inferred, such as a `patient_id` column."""
    masks: Annotated[str | None, Field(examples=["GLOB", "none"])] = None
    """Segmentation masks in the source: a glob for images, COCO files or VOC files, or `none`. Default: inferred."""
    mask_ignore: Annotated[
        str | None, Field(examples=["VALUE", "R,G,B", "CLASS", "none"], coerce_numbers_to_str=True)
    ] = None
    """Mask value of unlabelled pixels, which are not scored. Default: 255, if the masks hold class indices."""
    bands: Annotated[
        tuple[int | str, ...] | None, BeforeValidator(_wrap_scalar), AfterValidator(parse_band_selection)
    ] = None
    """Channels to keep, counted from 1, as in `4 3 2 5-8` or `4 3 2 rest`. A teacher sees the first three."""
    axes: Annotated[str | None, AfterValidator(parse_axes), Field(examples=["CHW", "NHW", "..."])] = None
    """Axis order of arrays: N images, H rows, W columns, C channels. Default: inferred from the shape."""
    tile: Annotated[int | None, AfterValidator(parse_tile)] = None
    """Cut large images into tiles of this size in pixels, at full resolution, and skip empty tiles."""
    frame_interval: Annotated[float | None, BeforeValidator(parse_frame_interval), Field(examples=["SECONDS"])] = None
    """Seconds between the frames that are read from a video, also beside images. Default: 1, for videos alone."""
    validation: NonNegativeInt = 0
    """Number of training images to hold out and evaluate on, instead of the test split."""

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ValueError(f"--classes names a class twice (received {' '.join(self.classes)}): remove the duplicate")
        return self

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.data,) if isinstance(self.data, str) else self.data

    @property
    def data_name(self) -> str:
        """The value of --data, as one string."""
        return " ".join(self.sources)

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions.from_arguments(*(getattr(self, name) for name in ReadOptions._fields))


class BackboneConfig(BaseConfig):
    """Backbone"""

    backbone: Annotated[str, AfterValidator(expand_alias)] = "resnet18"
    """Architecture: any timm model, `dinov2`, `convnet`, `convnet6` or `convnet6r`. A path or hf-hub: adds weights."""
    init: str | None = None
    """Initial weights: `pretrained` (timm's), a run, a checkpoint file, hf-hub: or local-dir:. Default: random."""
    stem: Literal["auto", "small", "stock"] = "auto"
    """ResNet stem: `small` is a 3 x 3 convolution without pooling, which `auto` selects up to 64 px."""
    freeze: tuple[str, ...] = ()
    """Names or globs of backbone layers to freeze, such as `conv1` or `layer[12]`."""
    freeze_norms: bool = False
    """Freeze the weights and running statistics of the backbone's BatchNorm layers."""
    first_blocks: PositiveInt | None = None
    """Train only the stem and this many initial blocks of the backbone."""
    last_blocks: PositiveInt | None = None
    """Train only this many final blocks of the backbone."""
    lora_rank: Annotated[int, Field(ge=0, le=4096)] = 0
    """Train only LoRA adapters of this rank in the unfrozen linear layers, and save them merged. 0 disables LoRA."""
    patch_drop: Annotated[float, Field(ge=0, lt=1)] = 0
    """Fraction of a ViT's patches to drop in the student. Target networks and evaluation see all patches."""
    blend: Annotated[tuple[UnitFloat, ...], Field(min_length=1, max_length=32)] = (1,)
    """Fraction of the trained weights when interpolating with the --init weights. Of several, the best is selected."""


class TeacherConfig(BaseConfig):
    """Distillation"""

    teacher: Annotated[tuple[str, ...], BeforeValidator(_resolve_model_names), Field(max_length=8)] = ()
    """Frozen models to distil, such as `dinov2`, a run or a file: alone, or together with --method or --branches."""
    teacher_size: ImageSize = 1024
    """Maximum input size of a pretrained teacher, in pixels."""
    teacher_weight: NonNegativeFloat = 1.0
    """Weight of the distillation loss, which is averaged over the teachers."""
    teacher_hidden: PositiveInt = 2048
    """Hidden dimension of the head that predicts a teacher's features."""


class MethodConfig(BaseConfig):
    """Method"""

    method: Annotated[
        str, _make_choice_validator(METHODS, CUSTOM_METHOD, *SUPERVISED_METHODS), Field(examples=list(METHODS))
    ] = "byol"
    """Self-supervised objective. `none` trains only by distillation from --teacher."""
    losses: tuple[CustomLossSpec, ...] = ()
    """The loss terms that were passed to `fastssl.train` as classes."""
    branches: Annotated[int, Field(ge=0, le=32)] = 1
    """Number of EMA target networks, K, in BYOL and DINO; equal decays share one. A step has K + 1 views, or 2."""
    pairing: Literal["all", "rotate"] = "all"
    """`all` passes each view through every target network, and `rotate` through one, in round-robin order."""
    tau: UnitFloat = 0.99
    """Initial EMA decay of the target networks. Several are spread around it by --tau-spread."""
    tau_spread: Annotated[float, Field(ge=1, le=100)] = 2
    """Ratio of 1 - tau between consecutive target networks. 1 gives equal decays."""
    decays: tuple[UnitFloat, ...] | None = None
    """Initial EMA decay of each target network, instead of --tau."""
    fold_targets: bool = False
    """Use running BatchNorm statistics in the target backbones, folded into their convolutions."""
    fp8_targets: bool = False
    """Run the linear layers of the target backbones in fp8."""
    loss: Literal["cosine", "contrastive"] = "cosine"
    """BYOL's loss. `contrastive` uses other images' targets as negatives, and converges faster."""
    mix: Literal["none", "mixup", "cutmix"] = "none"
    """Apply mixup or CutMix to half of the student's views, and mix their targets by the same weight."""
    temperature: PositiveFloat = 0.2
    """Softmax temperature of a contrastive loss, or of DINO's student."""
    hidden: NonNegativeInt = 4096
    """Hidden dimension of the projector and predictor. In SimCLR, 0 replaces the projector by a BatchNorm."""
    projection: PositiveInt = 256
    """Output dimension of the projector and predictor."""
    simclr_views: Annotated[int, Field(ge=2, le=16)] = 2
    """Number of views per image in SimCLR. The loss is averaged over all pairs of views."""
    prototypes: Annotated[int, Field(ge=2, le=10**6)] = 4096
    """Number of DINO prototypes, which is the output dimension of its head."""
    teacher_temperature: PositiveFloat = 0.04
    """Softmax temperature of DINO's targets."""
    local_crops: Annotated[int, Field(ge=0, le=32)] = 6
    """Number of local crops per image in DINO and LeJEPA. Only the student sees them."""
    local_scale: PositiveUnitFloat = 0.43
    """Size of the local crops, as a fraction of the global view size."""
    local_area: tuple[PositiveUnitFloat, PositiveUnitFloat] = (0.05, 0.4)
    """Minimum and maximum area of the local crops, as fractions of the image."""
    vicreg_weights: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (25, 25, 1)
    """Weights of VICReg's invariance, variance and covariance terms."""
    sigreg_weight: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """Weight of LeJEPA's SIGReg term, lambda. Its invariance term has 1 - lambda."""

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.method == CUSTOM_METHOD and not self.losses:
            raise ValueError("--method custom has no class: call fastssl.train(method=CLASS) from Python")
        method = self.method_spec
        if self.branches == 0 and (method.needs_targets or self.mix != "none"):
            requester = " with ".join(self.titles) if method.needs_targets else "--mix"
            raise ValueError(f"{requester} needs a target network (received --branches 0): pass --branches 1")
        if self.hidden == 0 and method.needs_projector:
            raise ValueError(f"--hidden 0 is only for SimCLR (received --method {self.method}): pass a positive value")
        if self.decays is not None and len(self.decays) != self.branches:
            raise ValueError(f"--decays has {len(self.decays)} values for {self.branches} branches: pass one for each")
        if min(self.target_decays, default=0) < 0:
            raise ValueError(
                f"--tau {self.tau} is too low to spread over {self.branches} branches: raise it, or pass --decays"
            )
        if self.local_area[0] > self.local_area[1]:
            raise ValueError(f"--local-area expects the minimum first (received {self.local_area}): swap the values")
        return self

    @property
    def method_spec(self) -> MethodSpec:
        """The properties of the method, combined with the requirements of the custom terms."""
        spec = BUILTIN_METHODS.get(self.method) or MethodSpec(self.losses[0]["name"], "", blurs_small_views=False)
        if any(loss["requires_ema_targets"] for loss in self.losses):
            spec = spec._replace(has_targets=True, needs_targets=True)
        unmixed_count = max((loss["view_count"] for loss in self.losses), default=0)
        view_count = unmixed_count if self.mix == "none" else 2 * unmixed_count - 1  # --mix takes half, rounded down
        return spec._replace(view_count=max(spec.view_count, view_count))

    @property
    def titles(self) -> list[str]:
        """The titles of the method, unless it has no loss, and of the added terms."""
        method_titles = [METHODS[self.method].title] if self.method in METHODS.keys() - {DISTILLATION_ONLY} else []
        return method_titles + [loss["name"] for loss in self.losses]

    @property
    def view_count(self) -> int:
        """The number of global views. Outside SimCLR, `simclr_views` is always 2, which is the minimum."""
        if self.method_spec.is_supervised and not self.method_spec.has_targets:
            return self.method_spec.view_count
        return max(self.simclr_views, self.branches + 1, self.method_spec.view_count)

    @property
    def mixed_view_count(self) -> int:
        """The number of global views that --mix applies to. They are the last ones."""
        return 0 if self.mix == "none" else self.view_count // 2

    @property
    def target_decays(self) -> tuple[float, ...]:
        if not self.method_spec.has_targets:
            return ()
        middle = (self.branches - 1) / 2
        return self.decays or tuple(
            round(1 - (1 - self.tau) * self.tau_spread ** (middle - index), 12) for index in range(self.branches)
        )


class GeometryConfig(BaseConfig):
    """Warp regression and rotation prediction"""

    geo: Geo = "none"
    """Add a loss that regresses the parameters of a random warp of this type."""
    geo_weight: NonNegativeFloat = 1.0
    """Weight of the warp regression loss."""
    geo_target: Literal["params", "matrix", "invariant"] = "params"
    """Regression target: an affine warp's parameters or its matrix. `invariant` trains warp invariance instead."""
    geo_component: Literal["all", "rotation", "translation", "scale", "shear"] = "all"
    """Sample and regress only this component of an affine warp."""
    geo_loss: Literal["mse", "logcosh"] = "mse"
    """Loss function of warp regression."""
    geo_input: Literal["backbone", "projector"] = "backbone"
    """Module whose output feeds the warp regression head."""
    geo_combine: Literal["difference", "concat"] = "difference"
    """How the warp regression head combines the features of a view and of its warp."""
    geo_modules: Annotated[int, Field(ge=1, le=2)] = 1
    """Number of warped views, 1 or 2. Each has its own regression head."""
    distortion: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """Maximum corner displacement of a homography, as a fraction of half the view size."""
    turn_weight: NonNegativeFloat = 0
    """Weight of a loss that predicts the 90-degree rotation of two extra views. It needs upright views."""

    @model_validator(mode="after")
    def _check_geometry(self) -> Self:
        if self.geo == "none" and self.geo_target == "invariant":
            raise ValueError("--geo-target does nothing without a warp (received invariant): add --geo affine")
        if self.geo_component != "all" and (self.geo == "homography" or self.geo_target == "matrix"):
            raise ValueError(f"--geo-component {self.geo_component} requires --geo affine and --geo-target params")
        return self

    @property
    def warp_config(self) -> WarpConfig | None:
        if self.geo == "none":
            return None
        as_matrix = self.geo == "homography" or self.geo_target == "matrix"
        return WarpConfig(self.geo, self.distortion, self.geo_component, as_matrix, self.geo_modules)


class DenseConfig(BaseConfig):
    """Dense features"""

    dense_weight: NonNegativeFloat = 1.0
    """Weight of the losses on feature maps: dense distillation with --teacher, and correspondence with --geo."""


class ViewConfig(BaseConfig):
    """Augmentation"""

    domain: Annotated[str | None, _make_choice_validator(DOMAINS), Field(examples=list(DOMAINS))] = None
    """Augmentation preset for this type of image. It overrides the recipe, and other flags override it."""
    size: ImageSize | None = None
    """View size in pixels. Default: the images' median shorter edge, at most --max-size."""
    max_size: ImageSize = 224
    """Upper limit on the default of --size."""
    pretrained_size: ImageSize | None = None
    """Default of --size with pretrained initial weights, which are far less accurate on small inputs."""
    scales: Annotated[tuple[PositiveUnitFloat, ...], Field(min_length=1, max_length=32)] = (1,)
    """Progressive resizing: view sizes as fractions of --size, each used for an equal number of steps."""
    max_side: ImageSize | None = None
    """Upper limit on the view size in training, in pixels. It caps --scales."""
    fit_sides: bool = False
    """For a fixed-size backbone, disable progressive resizing and rotation prediction. --scales turns this off."""
    min_area: PositiveUnitFloat = 0.08
    """Minimum area of the random resized crop, as a fraction of the image."""
    flip: UnitFloat = 0.5
    """Probability of a horizontal flip."""
    vertical_flip: UnitFloat = 0
    """Probability of a vertical flip."""
    quarter_turns: UnitFloat = 0
    """Probability of a rotation by a random multiple of 90 degrees, including 0."""
    jitter: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, HueJitter] = (0.4, 0.4, 0.2, 0.1)
    """Colour jitter strengths: brightness, contrast, saturation and hue."""
    keep_highlights: bool = True
    """Limit brightness jitter on greyscale images to a mean intensity of 90%."""
    grey: UnitFloat = 0.2
    """Probability of converting an RGB view to greyscale."""
    blur: UnitFloat | None = None
    """Probability of Gaussian blur. Default: 0.5 above 64 px or with SimCLR, and otherwise 0."""
    blur_radius: PositiveInt | None = None
    """Radius of the blur kernel in pixels. Default: 5% of the view size."""
    solarise: UnitFloat = 0.2
    """Probability of solarising each odd-numbered view."""

    @property
    def is_upright(self) -> bool:
        """Whether no view is flipped vertically or rotated."""
        return not (self.vertical_flip or self.quarter_turns)


class ResolvedViewConfig(ViewConfig):
    """A `ViewConfig` whose data-dependent defaults are set."""

    size: ImageSize
    blur: UnitFloat
    blur_radius: PositiveInt

    def get_view_sizes(self, patch_size: int = 1) -> list[int]:
        """Return the global view size in each phase of progressive resizing."""
        return [round_view_size(self.size * scale, patch_size) for scale in self.scales]


def round_view_size(size: float, patch_size: int) -> int:
    """Round `size` to the nearest multiple of `patch_size` that is at least MIN_VIEW_SIZE. Ties round up."""
    rounded_size = max(MIN_VIEW_SIZE, round(size))
    return patch_size * max((rounded_size + patch_size // 2) // patch_size, -(-MIN_VIEW_SIZE // patch_size))


class ScheduleConfig(BaseConfig):
    """Length and schedule"""

    epochs: PositiveInt = 200
    """Run length in epochs."""
    max_steps: PositiveInt | None = None
    """Run length in steps, instead of --epochs. The schedules span this length."""
    minutes: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Run length in minutes, instead of --epochs. A few timed steps convert it to --max-steps."""
    budget: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """Run length in millions of forward passes of a full-size view, instead of --epochs."""
    min_steps: NonNegativeInt = 5000
    """Minimum number of steps, unless you pass --epochs. It lengthens runs on small data sets."""
    batch_size: Annotated[int, Field(ge=2, le=10**12)] = 256
    """Global batch size: images per step, over all processes."""
    fit_batch: bool = False
    """Halve the batch size until it suits the view size and the data set size. --batch-size turns this off."""
    warmup_epochs: NonNegativeFloat = 10
    """Learning rate warm-up in epochs, limited to 10% of a short run."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """Learning rate decay to zero after the warm-up."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Random seed of the initial weights, the sample order and the augmentations."""


class OptimizerConfig(BaseConfig):
    """Optimiser"""

    optimiser: Literal["lars", "sgd", "adam", "adamw", "muon"] = "lars"
    """Optimisation algorithm."""
    lr: NonNegativeFloat = 1.0
    """Peak learning rate. LARS scales it by batch size / 256. For Muon it is an angle per step."""
    lr_steps: PositiveInt | None = None
    """Reference step count of --lr. A longer run scales the learning rate by sqrt(this / its steps)."""
    backbone_rate: PositiveFloat = 1.0
    """Learning rate of the backbone, as a multiple of the heads' learning rate."""
    transformer_rate: PositiveFloat = 1.0
    """Extra learning rate factor for a backbone with --init weights and no BatchNorm, such as a ViT."""
    layer_decay: PositiveUnitFloat = 1.0
    """Layer-wise learning rate decay: each backbone layer gets this fraction of the next layer's rate."""
    weight_decay: NonNegativeFloat = 1e-5
    """Weight decay. It does not apply to Muon, which keeps each matrix's norm constant."""
    max_grad_norm: PositiveFloat | None = None
    """Clip the global gradient norm to this value."""
    trust: PositiveFloat = 0.02
    """Trust coefficient of LARS."""
    clip: bool = True
    """Clip the LARS trust ratio, so that it never scales a gradient up."""


class SystemConfig(BaseConfig):
    """System (may change when a run resumes)"""

    device: Device = "auto"
    """Device type. `auto` selects a GPU if there is one."""
    devices: Annotated[int, Field(ge=1, le=1024)] = 1
    """Number of training processes on this node, one per GPU."""
    batch_norm: Literal["global", "per-rank"] = "global"
    """Scope of BatchNorm statistics. `per-rank` is faster, but results then depend on the number of processes."""
    precision: Precision = "auto"
    """Compute precision. `auto` selects bf16 on Ampere or later GPUs and AVX-512 BF16 CPUs, and otherwise fp32."""
    compile: Switch = "auto"
    """Use torch.compile. `auto` does on a GPU from 200,000 steps, or from 2,000 for a backbone without BatchNorm."""
    cuda_graph: Switch = "auto"
    """Replay each step as one CUDA graph. `auto` does on a single GPU, if the backbone can be captured."""
    unfused: tuple[Fusion, ...] = ()
    """Fused layers to disable: any of norm, winograd, frozen and pooling."""
    experimental: tuple[Experimental, ...] = ()
    """Kernels to enable that are untested on a GPU: statistics, pointwise, stem, pooling, muon, copies, overlap."""
    grad_checkpointing: bool = False
    """Recompute the backbone's activations in the backward pass, to save memory."""
    loader: Literal["auto", "resident", "stream", "ffcv", "dali"] = "auto"
    """Data loader. `auto` selects `resident` if the data fits on the device, and otherwise `stream`."""
    log_every: PositiveInt = 50
    """Steps between rows of metrics.jsonl."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints, in addition to one every five minutes."""
    eval_every: PositiveInt | None = None
    """Epochs between full kNN and linear evaluations."""
    probe: Probe = "lbfgs"
    """Linear probe: `lbfgs` to convergence, `adam` for 200 epochs, or `calibrated`, the classifier of `predict`."""
    tensorboard: bool = False
    """Also log the metrics to TensorBoard."""
    wandb: bool = False
    """Also log the metrics to Weights & Biases, configured by the WANDB_* environment variables."""
    mlflow: bool = False
    """Also log the metrics to MLflow, configured by the MLFLOW_* environment variables."""

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        if self.grad_checkpointing and self.cuda_graph == "on":
            raise ValueError("--cuda-graph on is incompatible with --grad-checkpointing: remove one of them")
        return self


SECTIONS = (
    DataConfig,
    BackboneConfig,
    MethodConfig,
    TeacherConfig,
    GeometryConfig,
    DenseConfig,
    ViewConfig,
    ScheduleConfig,
    OptimizerConfig,
    SystemConfig,
)
PYTHON_ONLY_OPTIONS = ("losses",)  # they have no flag
_WARP_OPTIONS = ("geo", "geo_target", "geo_component", "geo_modules", "distortion")
# The options that determine a global view or its warp. `method` is included because it selects their defaults.
AUGMENTATION_OPTIONS = (*ViewConfig.model_fields, "method", *_WARP_OPTIONS)
