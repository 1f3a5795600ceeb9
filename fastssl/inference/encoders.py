"""A frozen backbone with its own preprocessing, from a run, a checkpoint file, a pretrained model or an `nn.Module`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fastssl.config.backbone_spec import BackboneSpec
from fastssl.config.model_names import expand_alias, format_model_name, is_model_path, is_run_path
from fastssl.config.schema import round_view_size
from fastssl.inference.preprocessing import Preprocessing, Resizing
from fastssl.models import backbones, custom_backbone, weights
from fastssl.models.convnets import CONVNETS
from fastssl.models.transformers_backbone import wrap_if_transformers
from fastssl.runs import checkpoints
from fastssl.runs.model_loader import ModelSource, open_model
from fastssl.runs.model_metadata import ModelMetadata, format_statistics
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.spec import RunSpec, TeacherSpec
from fastssl.runtime.lazy_imports import timm
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.utils.cache_paths import compute_short_hash
from fastssl_pipelines.utils.errors import UsageError, get_first_line
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.terminal import logger
from fastssl_pipelines.utils.url_arguments import accept_urls

DEFAULT_SIZE = 224
SMALL_STEM_SIZE = 32

Model = str | Path | nn.Module


class Encoder(NamedTuple):
    backbone: nn.Module
    spec: BackboneSpec
    preprocessing: Preprocessing
    selected_channels: tuple[int, ...] | None = None  # the 1-based channels that --bands selected
    is_color: bool = True

    def compute_hash(self) -> str:
        """Hash the weights and the preprocessing, which together determine the features."""
        return compute_short_hash(weights.hash_weights(self.backbone.state_dict()) + repr(self.preprocessing))

    def remove_crop(self) -> "Encoder":
        return self._replace(preprocessing=self.preprocessing.remove_crop())


def get_run_preprocessing(spec: RunSpec) -> Preprocessing:
    return Preprocessing(spec.image_size, spec.mean, spec.std, levels=spec.intensity_range)


def _make_run_encoder(backbone: nn.Module, spec: RunSpec) -> Encoder:
    return Encoder(backbone, spec.backbone, get_run_preprocessing(spec), spec.selected_channels, spec.is_rgb)


def load_initial_encoder(run: RunDirectory, module: nn.Module | None = None) -> Encoder:
    spec = run.load_spec()
    with torch.random.fork_rng(devices=[]):
        backbone = checkpoints.rebuild_backbone(spec, weights.load_weights(run.initial_weights_path), module)
    return _make_run_encoder(backbone, spec)


def _check_input_size(backbone: nn.Module, model_name: str, size: int, channel_count: int) -> None:
    try:
        backbones.infer_feature_dim(backbone, size, channel_count)
    except Exception as error:  # each architecture raises its own type
        raise UsageError(
            f"{model_name} fails on input of shape [2, {channel_count}, {size}, {size}] ({get_first_line(error)}): "
            "pass another --size, or a model that returns pooled features"
        ) from error


def _make_module_encoder(
    module: nn.Module, size: int | None, manifest: Manifest | None, metadata: ModelMetadata | None = None
) -> Encoder:
    """Use the size and normalisation in `metadata`, else in `pretrained_cfg`, else the data's size and ImageNet's."""
    name, module = format_model_name(module), wrap_if_transformers(module)
    config: Any = next((layer.pretrained_cfg for layer in module.modules() if hasattr(layer, "pretrained_cfg")), {})
    mean, std = config.get("mean", timm.data.IMAGENET_DEFAULT_MEAN), config.get("std", timm.data.IMAGENET_DEFAULT_STD)
    channel_count = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), len(mean))
    if manifest and len(mean) != channel_count == manifest.channel_count:
        mean, std = manifest.mean, manifest.std
    if metadata and metadata.mean:
        mean, std, size = metadata.mean, metadata.std, size or metadata.size
    data_size = min(manifest.stored_shorter_edge, DEFAULT_SIZE) if manifest else DEFAULT_SIZE
    size = size or config.get("input_size", [data_size])[-1]
    spec = custom_backbone.make_module_spec(name, module, len(mean))
    with suppress(Exception):  # `_check_input_size` reports the cause
        module = custom_backbone.prepare_custom_backbone(module, size, spec.bands)
    _check_input_size(module, spec.name, size, spec.bands)
    return Encoder(module.eval(), spec, Preprocessing(size, tuple(mean), tuple(std)))


def _load_file_into_module(source: ModelSource, module: nn.Module, size: int | None) -> Encoder:
    metadata = source.metadata
    encoder = _make_module_encoder(module, size, None, metadata)
    backbone = source.load_weights(encoder.backbone, encoder.spec.name)
    if metadata and metadata.mean:
        return _make_model_encoder(backbone, encoder.spec, encoder.preprocessing.size, metadata)
    return encoder


def _load_model_encoder(
    model: str | Path, backbone: nn.Module | str | None, size: int | None, max_size: int | None
) -> Encoder:
    source = open_model(model)
    if isinstance(backbone, nn.Module) and source.path:
        return _load_file_into_module(source, backbone, size)
    backbone = backbone if source.path and isinstance(backbone, str) else None  # other models record theirs
    architecture = source.get_architecture(backbone and expand_alias(backbone))
    input_model = source.select_input_model(backbone)
    metadata, origin = input_model.get_statistics(architecture)
    if not metadata.mean and architecture.bands == 3:
        metadata, origin = (
            metadata._replace(mean=timm.data.IMAGENET_DEFAULT_MEAN, std=timm.data.IMAGENET_DEFAULT_STD),
            "ImageNet",
        )
    if len(metadata.mean) != architecture.bands:
        raise UsageError(
            f"{model} has {architecture.bands} input channel(s) and records no statistics for them: "
            "pass it to `train --init`, which takes those of the data"
        )
    is_small = architecture.small_stem or architecture.name in CONVNETS
    default_size = input_model.get_default_size(architecture) or (SMALL_STEM_SIZE if is_small else DEFAULT_SIZE)
    size = round_view_size(size or min(default_size, max_size or default_size), backbones.get_patch_size(architecture))
    spec = backbones.make_backbone_spec(architecture, size, {size}, architecture.small_stem, architecture.bands)
    network = source.build_backbone(spec)
    if size != default_size:
        _check_input_size(network, str(model), size, spec.bands)
    if not (source.metadata and source.metadata.mean):
        logger.info(f"{model} runs at {size} px, with {format_statistics(metadata, origin)}")
    return _make_model_encoder(network, spec, size, metadata)


def _make_model_encoder(backbone: nn.Module, spec: BackboneSpec, size: int, metadata: ModelMetadata) -> Encoder:
    read_options, intensity_range = metadata.input_spec
    resizing = metadata.resizing and Resizing(*metadata.resizing)
    preprocessing = Preprocessing(size, metadata.mean, metadata.std, resizing, intensity_range and (*intensity_range,))
    bands = tuple(map(int, read_options.bands)) if read_options.bands else None
    return Encoder(backbone.eval(), spec, preprocessing, bands, spec.bands == 3 and not bands)


def load_encoder(
    model: Model,
    module: nn.Module | str | None = None,
    size: int | None = None,
    max_size: int | None = None,
    manifest: Manifest | None = None,
) -> Encoder:
    """Load `model` in evaluation mode, on the CPU.

    Args:
        model: A run, a checkpoint file, the name of a pretrained model, or a module that returns pooled features.
        module: The custom module that a run trained, or a checkpoint file's module or architecture name.
        size: The input size of a pretrained model or a module. A run ignores it.
        max_size: The upper bound on a pretrained model's default size.
        manifest: The input data, from which a module takes its default size and normalisation.
    """
    if is_run_path(model):
        backbone = checkpoints.load_run_backbone(RunDirectory(model), module if isinstance(module, nn.Module) else None)
        return _make_run_encoder(backbone, RunDirectory(model).load_spec())
    if size is not None and not 8 <= size <= 1024:
        raise UsageError(f"--size is {size}, expected 8 to 1,024")
    with torch.random.fork_rng(devices=[]):  # weight initialisation must not advance the caller's RNG
        if isinstance(model, nn.Module):
            return _make_module_encoder(model, size, manifest)
        return _load_model_encoder(model, module, size, max_size)


@accept_urls()
def load_backbone(run: str | Path, backbone: nn.Module | str | None = None) -> nn.Module:
    """Return a backbone, on the CPU and in eval mode. It maps normalised images [N, C, H, W] to features [N, D].

    Its `pretrained_cfg` holds the `mean` and `std` of its input.

    Args:
        run: A run, a checkpoint file or a pretrained model. An unfinished run gives its last checkpoint.
        backbone: The custom module that the run trained, if any; the result is a trained copy of it. For a
            checkpoint file, a module or an architecture name, which by default is inferred.
    """
    encoder = load_single_encoder(run, backbone, None)
    network: Any = encoder.backbone
    statistics = {"mean": encoder.preprocessing.mean, "std": encoder.preprocessing.std}
    network.pretrained_cfg = getattr(network, "pretrained_cfg", {}) | statistics
    return network


def load_teacher_encoder(name: str, teacher: TeacherSpec) -> Encoder:
    """Load the model `name` as `teacher` ran it. A teacher with a grid sees whole images, so that it covers them."""
    encoder = load_encoder(name, size=teacher.size)
    return encoder.remove_crop() if teacher.grid_shape else encoder


def check_options_apply(models: Sequence[Model], size: int | None, backbone: nn.Module | str | None = None) -> None:
    if size is not None and all(map(is_run_path, models)):
        raise UsageError(f"--size {size} applies to pretrained models, and a run keeps the size it trained at")
    paths = [get_local_path(model) for model in models if not isinstance(model, nn.Module) and is_model_path(model)]
    if isinstance(backbone, str) and all(path.is_dir() for path in paths):
        raise UsageError(f"--backbone {backbone} applies to checkpoint files, and other models record their own")


def load_single_encoder(model: Model, module: nn.Module | str | None, size: int | None) -> Encoder:
    """Like `load_encoder`, but rejects a `size` or an architecture name that `model` would ignore."""
    check_options_apply([model], size, module)
    return load_encoder(model, module, size)
