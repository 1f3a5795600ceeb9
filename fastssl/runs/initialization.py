"""Selects the architecture, the image size and the input normalisation that a run's initial weights expect."""

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from fastssl.config.backbone_spec import BackboneSpec
from fastssl.config.model_names import PRETRAINED, is_model_location
from fastssl.config.schema import BackboneConfig
from fastssl.config.train_config import TrainConfig
from fastssl.models.convnets import CONVNETS
from fastssl.runs.model_loader import ModelSource, open_model, open_pretrained_model
from fastssl.runs.model_metadata import ModelMetadata, format_statistics
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.utils.terminal import logger


def open_initial_model(config: BackboneConfig) -> ModelSource | None:
    """Return the source of the initial weights, or None if they are random or a custom module's own."""
    if config.init != PRETRAINED:
        return open_model(config.init) if config.init else None
    return (open_model if is_model_location(config.backbone) else open_pretrained_model)(config.backbone)


def resolve_architecture(config: BackboneConfig) -> BackboneSpec:
    """Return --backbone, with the stem and the arguments of --init if that has the same architecture."""
    if config.init == PRETRAINED and not is_model_location(config.backbone):
        return BackboneSpec(name=config.backbone)
    source = open_initial_model(config)
    return source.get_architecture(config.backbone) if source else BackboneSpec(name=config.backbone)


def apply_pretrained_size(config: TrainConfig) -> TrainConfig:
    """Give initial weights that record no size of their own the default size of --init pretrained."""
    model, views = config.model, config.views
    if views.size or not views.pretrained_size or model.init == PRETRAINED:
        return config
    if not (source := open_initial_model(model)):
        return config
    default_size = min(views.pretrained_size, views.max_size)
    if not source.path and not is_model_location(source.name):  # a timm name
        return config.replace(size=default_size)
    if (metadata := source.select_input_model(model.backbone).metadata) and metadata.resizing:  # a model directory
        return config.replace(size=min(metadata.size or default_size, default_size))
    architecture = source.get_architecture(model.backbone)
    if source.metadata or architecture.small_stem or architecture.is_custom_module or architecture.name in CONVNETS:
        return config
    return config.replace(size=min(source.get_default_size(architecture) or views.pretrained_size, views.max_size))


def _find_statistics(config: BackboneConfig, spec: BackboneSpec, module: nn.Module | None) -> tuple[ModelMetadata, str]:
    """Return the statistics of the initial weights, which are empty if unknown, and the name of their source."""
    source = open_initial_model(config)
    if source and (source.metadata or module is None):
        return source.select_input_model(config.backbone).get_statistics(spec)
    if module is not None:
        for submodule in module.modules():
            hub_config = getattr(submodule, "pretrained_cfg", {})
            if "mean" in hub_config and "std" in hub_config:
                return ModelMetadata(tuple(hub_config["mean"]), tuple(hub_config["std"])), "the module's pretrained_cfg"
        if source or any(type(submodule).__module__.startswith("torchvision.") for submodule in module.modules()):
            return ModelMetadata(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD), "ImageNet"
    return ModelMetadata(), ""


def select_input_statistics(
    config: BackboneConfig, spec: BackboneSpec, module: nn.Module | None, manifest: Manifest
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and std that the initial weights expect, if known for this channel count, and else the data's."""
    metadata, source = _find_statistics(config, spec, module)
    if len(metadata.mean) != manifest.channel_count:
        metadata, source = ModelMetadata(manifest.mean, manifest.std), "the training images"
    if config.init or module is not None:
        logger.info(f"Inputs are normalised with {format_statistics(metadata, source)}")
    return metadata.mean, metadata.std
