"""The one loader behind every MODEL argument: it finds a model's architecture, input statistics and weights."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import nn

from fastssl.config import model_names
from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX, BackboneSpec
from fastssl.config.model_names import LOCAL_DIR_PREFIX, REPOSITORY_CONFIG_FILE
from fastssl.models import backbones, checkpoints, pretrained
from fastssl.runs.model_metadata import ModelMetadata, read_model_metadata
from fastssl.runs.run_directory import RunDirectory
from fastssl.runtime.lazy_imports import timm
from fastssl_pipelines.preparation.spec import NO_INPUT_SPEC, ModelInputSpec
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.mirrors import get_local_path

# DINOv2 is configured for the 518 px of its short final training phase, but its authors evaluate it at 224 px.
DINOV2_SIZE = 224
DINOV2_FINAL_SIZE = 518


class ModelSource(NamedTuple):
    """A model whose weights are not loaded yet."""

    name: str
    metadata: ModelMetadata | None
    """None for another project's checkpoint file."""
    path: Path | None = None
    """The checkpoint file, or None if timm or `transformers` loads `name`."""

    def read_checkpoint(self) -> checkpoints.Checkpoint:
        if self.path:
            return checkpoints.read_checkpoint(self.path)
        backbone = backbones.build_backbone(self.get_architecture(), self.name)
        return checkpoints.make_checkpoint(self.name, backbone.state_dict())

    def get_architecture(self, name: str | None = None) -> BackboneSpec:
        """Return the recorded or inferred architecture. Another architecture's `name` overrides it."""
        if name and model_names.is_model_location(name):
            return open_model(name).get_architecture()
        if name is None:
            return self._find_architecture()
        if name.startswith(CUSTOM_MODULE_PREFIX):
            return BackboneSpec(name=name)
        with suppress(checkpoints.UnknownArchitectureError):
            own = self._find_architecture()
            if own.has_architecture(name):
                return own.model_copy(update={"name": name})
        fitted = checkpoints.fit_architecture(self.read_checkpoint(), name) if self.path else None
        return fitted or BackboneSpec(name=name)

    def _find_architecture(self) -> BackboneSpec:
        recorded = self.metadata and self.metadata.backbone
        if recorded and not recorded.is_custom_module and not model_names.is_model_location(recorded.name):
            return recorded
        return checkpoints.infer_backbone_spec(self.read_checkpoint())

    def select_input_model(self, backbone: str | None) -> "ModelSource":
        """Return the pretrained model that `backbone` locates if this file records no input, and else `self`."""
        if self.metadata or not (backbone and model_names.is_model_location(backbone)):
            return self
        model = open_model(backbone)
        return model if model.metadata and model.metadata.resizing else self

    def get_default_size(self, architecture: BackboneSpec) -> int | None:
        """Return the recorded size, else that of the position embedding or the fixed input, else None."""
        if self.metadata:
            return self.metadata.size
        size = architecture.arguments.get("img_size") or backbones.get_fixed_size(architecture.name)
        size = size[-1] if isinstance(size, list) else size  # timm saves [height, width]
        return DINOV2_SIZE if size == DINOV2_FINAL_SIZE else size

    def get_statistics(self, architecture: BackboneSpec) -> tuple[ModelMetadata, str]:
        """Return the input mean and std, which are empty if unknown, and a description of their origin."""
        if self.metadata:
            return self.metadata, self.name
        checkpoint = self.read_checkpoint()
        has_tag = "." in architecture.name  # as in `resnet50.a1_in1k`
        if len(checkpoint.mean) == architecture.bands and not has_tag:
            return ModelMetadata(tuple(checkpoint.mean), tuple(checkpoint.std)), f"the layout of {self.name}"
        if (config := backbones.get_timm_config(architecture.name)) and not architecture.small_stem:
            return ModelMetadata(tuple(config.mean), tuple(config.std)), f"timm's pretrained {architecture.name}"
        return ModelMetadata(), ""

    def build_backbone(self, spec: BackboneSpec) -> nn.Module:
        """Return the network that `spec` describes, with this model's weights."""
        if not self.path and backbones.is_same_network(self.get_architecture(), spec):
            return backbones.build_backbone(spec, self.name)
        return self.load_weights(backbones.build_backbone(spec), spec.name)

    def load_weights(self, backbone: nn.Module, architecture_name: str) -> nn.Module:
        checkpoints.load_checkpoint_weights(backbone, self.read_checkpoint(), architecture_name)
        return backbone


def open_pretrained_model(name: str) -> ModelSource:
    """Open a timm name, an `hf-hub:` repository or a `local-dir:`."""
    architecture, config, record = pretrained.read_pretrained_config(name)
    metadata = ModelMetadata.from_record(record) if record else ModelMetadata()
    data_config = timm.data.resolve_data_config({}, config)
    channel_count, height, width = data_config["input_size"]
    if config.get("fixed_input_size") and height != width:
        raise UsageError(f"{name} accepts only {width} x {height} px: pass a model with square inputs")
    # An export has no tag, and keeps its exported size.
    is_dinov2 = "dinov2" in architecture.name and config.get("tag") and width == DINOV2_FINAL_SIZE
    metadata = metadata._replace(
        mean=tuple(data_config["mean"]),
        std=tuple(data_config["std"]),
        size=DINOV2_SIZE if is_dinov2 else width,
        backbone=architecture.model_copy(update={"bands": channel_count}),
    )
    if channel_count == 3 and metadata.input_spec == NO_INPUT_SPEC:  # timm's transform takes only 8-bit RGB images
        resizing = data_config["crop_pct"], data_config["crop_mode"], data_config["interpolation"]
        metadata = metadata._replace(resizing=resizing)
    return ModelSource(name, metadata)


def open_model(model: str | Path) -> ModelSource:
    """Resolve a run, a checkpoint file, a timm name, `hf-hub:` or `local-dir:`. Raises UsageError if it is none."""
    name = model_names.resolve_model_name(model)
    if name.startswith(LOCAL_DIR_PREFIX) or not (model_names.is_model_path(model) or model_names.is_run_path(model)):
        return open_pretrained_model(name)
    path = get_local_path(name)
    if model_names.is_run_path(path) and not RunDirectory(path).is_finished:
        raise UsageError(f"{model} is unfinished, so its weights would change: finish it first")
    if path.is_dir() and RunDirectory(path).weights_path.is_file():
        path = RunDirectory(path).weights_path
    if not path.is_file():
        reason = f"it has no run.json or {REPOSITORY_CONFIG_FILE}" if path.exists() else "it does not exist"
        is_repository_id = not path.exists() and len(path.parts) == 2 and not path.parent.exists()
        hint = f". For a model on the Hugging Face Hub, pass hf-hub:{model}" if is_repository_id else ""
        raise UsageError(f"{model} is not a run, a checkpoint file or a model directory: {reason}{hint}")
    if path.name in pretrained.WEIGHT_FILES and pretrained.is_model_directory(path.parent):
        source = open_pretrained_model(f"{LOCAL_DIR_PREFIX}{path.parent}")
        is_transformers_model = source.get_architecture().is_transformers_model
        return source if is_transformers_model else source._replace(name=str(model), path=path)
    return ModelSource(str(model), read_model_metadata(path), path)


def read_model_input(model: object) -> tuple[ModelInputSpec, int | None]:
    """Return how the images of `model` are read, and its channel count, which is None if it takes any as RGB."""
    metadata: ModelMetadata | None
    if isinstance(model, ModelMetadata):
        metadata = model
    elif model_names.is_run_path(model):
        metadata = read_model_metadata(model)
    elif isinstance(model, str | Path) and (isinstance(model, Path) or model_names.is_model_location(model)):
        metadata = open_model(model).metadata
    else:
        metadata = None
    if not metadata or not metadata.mean:
        return NO_INPUT_SPEC, None
    return metadata.input_spec, None if metadata.resizing else len(metadata.mean)
