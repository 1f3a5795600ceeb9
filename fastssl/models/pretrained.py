"""Pretrained models of timm and `transformers`, from the Hugging Face Hub or a local directory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastssl.config.backbone_spec import TRANSFORMERS_PREFIX, BackboneSpec
from fastssl.config.model_names import HUB_PREFIX, LOCAL_DIR_PREFIX, REPOSITORY_CONFIG_FILE, REPOSITORY_PREFIXES
from fastssl.models import transformers_backbone
from fastssl.runtime.lazy_imports import hub, timm
from fastssl_pipelines.utils.errors import UsageError, format_suggestion, get_first_line
from fastssl_pipelines.utils.hub_timeout import limit_hub_timeout
from fastssl_pipelines.utils.outputs import make_provenance_tag
from fastssl_pipelines.utils.terminal import logger

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SHARD_INDEX_FILE = "model.safetensors.index.json"
CONNECT_TIMEOUT_SECONDS = 5
MANUAL_DOWNLOAD_HINT = "download it elsewhere, and pass local-dir:DIRECTORY or its weights file"
# The `model_args` that describe a classifier or the input channels, which `BackboneSpec` sets itself.
IGNORED_MODEL_ARGUMENTS = ("num_classes", "in_chans")


class PretrainedConfig(NamedTuple):
    architecture: BackboneSpec
    pretrained_cfg: dict[str, Any]
    """The input size, statistics and resizing, with timm's keys."""
    export_record: dict[str, Any] | None = None
    """The preprocessing that `fastssl export` recorded."""


def _check_hub_access(name: str, logs_download: bool = True) -> None:
    """Fail within seconds if a download is needed and the Hub is unreachable. timm would retry for minutes."""
    limit_hub_timeout()
    config = None if name.startswith(REPOSITORY_PREFIXES) else timm.get_pretrained_cfg(name)
    hub_id = name.removeprefix(HUB_PREFIX) if name.startswith(HUB_PREFIX) else config and config.hf_hub_id
    if not hub_id:
        return
    repository, _, revision = hub_id.partition("@")
    files = [config.hf_hub_filename] if config and config.hf_hub_filename else (*WEIGHT_FILES, SHARD_INDEX_FILE)
    if any(isinstance(hub.try_to_load_from_cache(repository, file, revision=revision or None), str) for file in files):
        return
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, REPOSITORY_CONFIG_FILE), timeout=CONNECT_TIMEOUT_SECONDS)
    except hub.errors.HfHubHTTPError:
        pass  # the Hub is reachable, and timm will report its response
    except Exception as error:  # the types depend on the HTTP library
        message = f"cannot reach Hugging Face for {repository} ({type(error).__name__})"
        raise UsageError(f"{message}: {MANUAL_DOWNLOAD_HINT}") from error
    if logs_download:
        license_name = config.license if config and config.license else f"see huggingface.co/{repository}"
        logger.info(f"Downloading {repository} from Hugging Face. Its licence: {license_name}")


@contextmanager
def _report_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # from the Hub, the files or the architecture
        hint = "" if name.startswith(LOCAL_DIR_PREFIX) else f": check the name, or {MANUAL_DOWNLOAD_HINT}"
        raise UsageError(f"cannot load {name} ({get_first_line(error)}){hint}") from error


def _split_location(name: str) -> tuple[str, str | None]:
    """Return the directory or the repository of `name`, and its revision."""
    if name.startswith(LOCAL_DIR_PREFIX):
        return name.removeprefix(LOCAL_DIR_PREFIX), None
    repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    return repository, revision or None


def _read_repository_config(name: str) -> dict[str, Any]:
    location, revision = _split_location(name)
    if name.startswith(LOCAL_DIR_PREFIX):
        return json.loads(Path(location, REPOSITORY_CONFIG_FILE).read_bytes())
    _check_hub_access(name, logs_download=False)
    return json.loads(Path(hub.hf_hub_download(location, REPOSITORY_CONFIG_FILE, revision=revision)).read_bytes())


def is_model_directory(directory: Path) -> bool:
    """Whether `directory` has the config.json of timm or of `transformers`."""
    try:
        return not {"architecture", "model_type"}.isdisjoint(_read_repository_config(f"{LOCAL_DIR_PREFIX}{directory}"))
    except (OSError, ValueError, TypeError):
        return False


def _read_registered_config(name: str) -> PretrainedConfig:
    known_names = timm.list_pretrained()
    if name not in known_names and not any(known_name.startswith(f"{name}.") for known_name in known_names):
        hint = (
            format_suggestion(name, known_names) or ": pass a path, hf-hub:OWNER/NAME or one of timm.list_pretrained()"
        )
        raise UsageError(f"{name} is not a run, a file or a pretrained timm model{hint}")
    return PretrainedConfig(BackboneSpec(name=name), timm.get_pretrained_cfg(name).to_dict())  # type: ignore[union-attr]


def _parse_repository_config(name: str) -> PretrainedConfig:
    with _report_load_errors(name):
        fields = _read_repository_config(name)
        record = fields.get("preprocessing") if fields.get("origin") == make_provenance_tag("export") else None
        if "architecture" in fields:  # timm's
            config, architecture, arguments = timm.models._hub._parse_model_cfg(fields, {})
            if not timm.is_model(architecture):
                raise UsageError(f"{name} has the architecture {architecture!r}, which timm {timm.__version__} lacks")
            arguments = {key: value for key, value in arguments.items() if key not in IGNORED_MODEL_ARGUMENTS}
            return PretrainedConfig(BackboneSpec(name=architecture, arguments=arguments), config, record)
        if "model_type" not in fields:
            raise UsageError(f"the {REPOSITORY_CONFIG_FILE} of {name} is neither timm's nor that of transformers")
        config = transformers_backbone.read_transformers_config(*_split_location(name))
        with torch.device("meta"):
            backbone: Any = transformers_backbone.build_transformers_backbone(config)
        spec = BackboneSpec(name=TRANSFORMERS_PREFIX + config["model_type"], transformers_config=config)
        return PretrainedConfig(spec, backbone.pretrained_cfg, record)


_parse_hub_config = cache(_parse_repository_config)


def read_pretrained_config(name: str) -> PretrainedConfig:
    """Describe a timm name, `hf-hub:` or `local-dir:` without reading its weights."""
    if name.startswith(HUB_PREFIX):
        return _parse_hub_config(name)
    return _parse_repository_config(name) if name.startswith(LOCAL_DIR_PREFIX) else _read_registered_config(name)


def get_pooling_dims(model: nn.Module) -> tuple[int, ...]:
    """Return the output dimensions to average for timm's unpooled `*_enc` models, and () for other models."""
    architecture = getattr(model, "pretrained_cfg", {}).get("architecture") or ""
    if not architecture.endswith("_enc"):
        return ()
    return (2, 3) if architecture.startswith("mobilenet") else (1,)  # a feature map, or tokens [N, tokens, D]


def add_pooling(model: nn.Module) -> nn.Module:
    """Make a timm model return [N, D]. A subclass keeps the parameter names, which a wrapper would prefix."""
    model_class = type(model)
    if dims := get_pooling_dims(model):

        def forward(self: nn.Module, images: Tensor) -> Tensor:
            return model_class.forward(self, images).mean(dims)

        model.__class__ = type(model_class.__name__, (model_class,), {"forward": forward})
    return model


def create_pretrained_model(name: str, spec: BackboneSpec) -> nn.Module:
    """Load the model `name` without its classifier, for the size and the input channels of `spec`."""
    _check_hub_access(name)
    with _report_load_errors(name):
        if spec.is_transformers_model:
            return transformers_backbone.load_transformers_backbone(*_split_location(name), spec.bands)
        return add_pooling(timm.create_model(name, pretrained=True, num_classes=0, **spec.timm_arguments))
