"""The names of models: a run, a checkpoint file, a pretrained timm model, a model directory or a Hub repository."""

import re
from pathlib import Path
from typing import TypeGuard

from fastssl.config.backbone_spec import CUSTOM_MODULE_PREFIX, TRANSFORMERS_PREFIX
from fastssl_pipelines.utils.mirrors import get_local_path
from fastssl_pipelines.utils.outputs import RUN_FILE
from fastssl_pipelines.utils.remote import is_url

ALIASES = {"dinov2": "vit_small_patch14_dinov2.lvd142m"}
HUB_PREFIX = "hf-hub:"
LOCAL_DIR_PREFIX = "local-dir:"
REPOSITORY_PREFIXES = (HUB_PREFIX, LOCAL_DIR_PREFIX)
REPOSITORY_CONFIG_FILE = "config.json"
CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
VIT_PATTERN = re.compile(rf"vit_|{TRANSFORMERS_PREFIX}(vit|dinov2|dinov3_vit|deit|beit|clip|siglip|ijepa)")
PRETRAINED = "pretrained"  # the --init value that selects the weights of --backbone


def expand_alias(name: str) -> str:
    return ALIASES.get(name, name)


def is_vit_name(architecture: str) -> bool:
    return bool(VIT_PATTERN.match(expand_alias(architecture)))


def is_run_path(model: object) -> TypeGuard[str | Path]:
    """A run directory takes precedence over a pretrained model of the same name."""
    return isinstance(model, str | Path) and (get_local_path(model) / RUN_FILE).is_file()


def is_model_path(model: str | Path) -> bool:
    """Whether `model` is a path, which may not exist, rather than an architecture or a name with a prefix."""
    name = str(model)
    if name.startswith((*REPOSITORY_PREFIXES, CUSTOM_MODULE_PREFIX, TRANSFORMERS_PREFIX)):
        return False
    if isinstance(model, Path) or Path(name).name != name or name.endswith(CHECKPOINT_SUFFIXES):
        return True
    if not name or not Path(name).exists() or name in (*ALIASES, PRETRAINED) or re.fullmatch(r"convnet\d*", name):
        return False
    import timm

    return not timm.is_model(name)


def is_model_location(name: str) -> bool:
    """Whether `name` locates one set of weights. An architecture's name does not."""
    return name.startswith(REPOSITORY_PREFIXES) or is_model_path(name)


def format_model_name(model: object) -> str:
    """Return the name for messages and for run.json. An `nn.Module` is named by its class."""
    return str(model) if isinstance(model, str | Path) else CUSTOM_MODULE_PREFIX + type(model).__name__


def resolve_model_name(model: str | Path) -> str:
    """Return a name that means the same model from any working directory."""
    if is_url(model):
        return model
    name = str(model)
    path = Path(name.removeprefix(LOCAL_DIR_PREFIX)).expanduser()
    if is_run_path(model):
        return str(path.resolve())
    if name.startswith(LOCAL_DIR_PREFIX) or (is_model_path(model) and (path / REPOSITORY_CONFIG_FILE).is_file()):
        return f"{LOCAL_DIR_PREFIX}{path.resolve()}"
    if is_model_path(model):
        # In the Hub's cache, files are symbolic links to blobs that have no config.json beside them.
        return str(path.parent.resolve() / path.name) if path.exists() else name
    return expand_alias(name)
