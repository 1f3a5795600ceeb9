"""What a checkpoint records, or its layout implies, that the tensors' shapes do not show."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from fastssl.models.checkpoints.names import normalize_names
from fastssl.models.checkpoints.search import select_prefix
from fastssl.models.checkpoints.unpickling import Placeholder
from fastssl.models.weights import StateDict
from fastssl.runtime.lazy_imports import timm

Statistics = tuple[tuple[float, ...], tuple[float, ...]]
CONFIG_KEYS = ("args", "hyper_parameters", "config", "cfg")
ARCHITECTURE_KEYS = ("arch", "architecture", "model", "model_name", "backbone")
# The prefixes of a plain state dict. A few timm models keep all layers under `body` or `encoder`.
PLAIN_PREFIX_PATTERN = re.compile(r"((state_dict|model|module|_orig_mod)\.)*((body|encoder)\.)?")
# These projects release plain state dicts with timm's names, so only the file name identifies them.
RELEASE_NAME_PATTERN = re.compile(r"dino|deit|(?<![a-z])mae(?![a-z])", re.IGNORECASE)
# solo-learn uses its small stem for these two datasets only. The keys are their class counts.
SOLO_LEARN_STATISTICS: dict[int, Statistics] = {
    10: ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    100: ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}


class Conventions(NamedTuple):
    architectures: tuple[str, ...]  # timm names, which may not fit the tensors
    statistics: Statistics  # the input mean and std, which are empty if unknown
    has_twelve_heads: bool  # the ViTs of MoCo v3 and of solo-learn's MAE, up to ViT-B
    stem_padding: int  # of a ResNet's 3 x 3 stem


def _unwrap_value(value: Any) -> Any:
    """Return the content of an argparse.Namespace or an OmegaConf node."""
    if not isinstance(value, Placeholder):
        return value
    attributes = value.attributes
    return attributes.get("_content", attributes.get("_val", attributes | value))


def _list_records(content: dict, key: str) -> list[Any]:
    configs = [content, *(_unwrap_value(content.get(config_key)) for config_key in CONFIG_KEYS)]
    return [_unwrap_value(config[key]) for config in configs if isinstance(config, dict) and key in config]


def _find_recorded_numbers(content: dict, key: str) -> tuple[float, ...]:
    for record in _list_records(content, key):
        values = list(map(_unwrap_value, record)) if isinstance(record, list | tuple) else []
        if values and all(isinstance(value, int | float) for value in values):
            return tuple(map(float, values))
    return ()


def _list_architectures(name: str, content: dict) -> tuple[str, ...]:
    records = [record for key in ARCHITECTURE_KEYS for record in _list_records(content, key)]
    names = [record.partition(".")[0] for record in records if isinstance(record, str)]
    names.append(re.split(r"[.-]", Path(name).name)[0])
    return tuple(filter(timm.is_model, names))


def _has_fixed_position_table(backbone: StateDict) -> bool:
    """The sine-cosine tables of MAE and MoCo v3 have zeros for the class token."""
    table = backbone.get("pos_embed")
    return table is not None and table.ndim == 3 and table.shape[1] > 2 and not table[0, 0].any() and bool(table.any())


def _has_moco_position_table(backbone: StateDict) -> bool:
    """In MoCo v3's table, the first half of each vector depends only on the row."""
    if not _has_fixed_position_table(backbone):
        return False
    first_halves = backbone["pos_embed"][0, 1:3].chunk(2, dim=1)[0]
    return bool(first_halves.any()) and first_halves[0].equal(first_halves[1])


def _is_solo_learn(content: dict, tensors: StateDict) -> bool:
    """solo-learn writes Lightning checkpoints with an online classifier and without hyper-parameters."""
    modules = {name.partition(".")[0] for name in select_prefix(tensors, "state_dict.")}
    has_modules = "backbone" in modules and not modules.isdisjoint({"projector", "decoder"})
    is_lightning = "pytorch-lightning_version" in content and "hyper_parameters" not in content
    return is_lightning and has_modules and "state_dict.classifier.weight" in tensors


def _implies_imagenet_statistics(name: str, content: dict, backbone: StateDict, prefix: str) -> bool:
    """Self-supervised projects and torchvision use ImageNet's statistics. Those of timm depend on the model."""
    if "format_version" in content or {"arch", "version"} <= content.keys():  # fastssl's and timm's training
        return False
    names = normalize_names(backbone)
    has_foreign_names = "mask_token" in backbone or any(key != value for key, value in names.items())
    is_submodule = not PLAIN_PREFIX_PATTERN.fullmatch(prefix)
    is_fine_tuned_mae = prefix == "model." and "fc_norm.weight" in backbone
    is_release = bool(RELEASE_NAME_PATTERN.search(Path(name).name))
    return is_submodule or has_foreign_names or is_fine_tuned_mae or is_release or _has_fixed_position_table(backbone)


def infer_conventions(name: str, content: dict, tensors: StateDict, prefix: str) -> Conventions:
    """Inspect the file `name`, whose backbone is under `prefix` in `tensors`, the flattened `content`."""
    backbone = select_prefix(tensors, prefix)
    is_solo_learn = _is_solo_learn(content, tensors)
    has_solo_learn_stem = is_solo_learn and "conv1.weight" in backbone and backbone["conv1.weight"].shape[-1] == 3
    mean, std = _find_recorded_numbers(content, "mean"), _find_recorded_numbers(content, "std")
    if not mean or len(mean) != len(std) or min(std) <= 0:
        mean, std = (), ()
        if has_solo_learn_stem:
            mean, std = SOLO_LEARN_STATISTICS.get(len(tensors["state_dict.classifier.weight"]), ((), ()))
        elif _implies_imagenet_statistics(name, content, backbone, prefix):
            mean, std = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    is_solo_learn_mae = is_solo_learn and "state_dict.decoder.mask_token" in tensors
    has_twelve_heads = prefix.endswith("base_encoder.") or is_solo_learn_mae or _has_moco_position_table(backbone)
    return Conventions(
        _list_architectures(name, content), (mean, std), has_twelve_heads, 2 if has_solo_learn_stem else 1
    )
