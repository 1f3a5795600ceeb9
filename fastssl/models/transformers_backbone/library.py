"""Imports transformers on first use, and suppresses its output. All uses of its private API are in this file."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from fastssl_pipelines.utils.errors import UsageError


@contextmanager
def use_transformers() -> Iterator[Any]:
    """Yield the `transformers` module, with its log, warnings and progress bars disabled."""
    if find_spec("transformers") is None:
        raise UsageError("a model of transformers needs the `transformers` extra: run `pip install transformers`")
    import transformers

    # Otherwise, loading a repository without safetensors asks a Hub service to open a pull request on it.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    tqdm_hook = transformers.logging.set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(tqdm_hook)


def map_checkpoint_keys(model: Any) -> dict[str, list[str]]:
    """Map each key of the library's checkpoint format to the keys of `model.state_dict()` that it concatenates.

    Releases of transformers rename and split their modules, but they all read and write the same checkpoint keys.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import revert_weight_conversion

    # `from_pretrained` records only the conversions that its file needed, which would make the keys depend on the file.
    model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    keys = list(model.state_dict())
    key_indices = {key: torch.tensor([index], device="cpu") for index, key in enumerate(keys)}
    converted = revert_weight_conversion(model, key_indices)
    return {key: [keys[index] for index in indices.tolist()] for key, indices in converted.items()}


def has_file(source: str, file_name: str, **hub_options: Any) -> bool:
    """Return whether the directory or Hub repository `source` has the file, which is then in the local cache."""
    from transformers.utils import cached_file

    return cached_file(source, file_name, _raise_exceptions_for_missing_entries=False, **hub_options) is not None
