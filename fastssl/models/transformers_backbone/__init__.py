"""Vision models of the optional `transformers` library as backbones. Importing this package does not import it."""

from fastssl.models.transformers_backbone.loading import (
    build_transformers_backbone,
    get_transformers_config,
    load_transformers_backbone,
    read_transformers_config,
    wrap_if_transformers,
)
from fastssl.models.transformers_backbone.wrapper import TransformersBackbone

__all__ = [
    "TransformersBackbone",
    "build_transformers_backbone",
    "get_transformers_config",
    "load_transformers_backbone",
    "read_transformers_config",
    "wrap_if_transformers",
]
