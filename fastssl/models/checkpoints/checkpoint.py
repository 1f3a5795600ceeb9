"""A checkpoint's tensors, and the location of the backbone among them."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from fastssl.models.checkpoints import search
from fastssl.models.checkpoints.conventions import Conventions, infer_conventions
from fastssl.models.checkpoints.files import load_file
from fastssl.models.checkpoints.names import normalize_names
from fastssl.models.checkpoints.unpickling import Placeholder
from fastssl.models.weights import StateDict
from fastssl_pipelines.utils.errors import UsageError

TOKEN_EMBEDDING_PATTERN = re.compile(r"\b(word_embeddings|embed_tokens|tok_embeddings|token_embedding|wte|shared)\.")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    content: dict = field(repr=False)
    all_tensors: StateDict = field(repr=False)
    """Every tensor but the optimiser's, with the keys of nested dicts joined by dots."""
    prefix: str
    """The prefix of the backbone in `all_tensors`, such as `teacher.backbone.`."""
    ambiguous_prefixes: list[str]
    """The networks in the file, if no rule selects one. It then fits only a module that contains all of them."""
    conventions: Conventions

    @cached_property
    def tensors(self) -> StateDict:
        """The tensors under `prefix`, without it. They include the backbone's own head."""
        return search.select_prefix(self.all_tensors, self.prefix)

    @cached_property
    def normalized_tensors(self) -> StateDict:
        """`tensors` with timm's names."""
        return {name: self.tensors[key] for name, key in normalize_names(self.tensors).items()}

    @property
    def mean(self) -> tuple[float, ...]:
        return self.conventions.statistics[0]

    @property
    def std(self) -> tuple[float, ...]:
        return self.conventions.statistics[1]

    def describe_ambiguity(self) -> str:
        names = " and ".join(prefix.removesuffix(".") for prefix in self.ambiguous_prefixes)
        return f"{self.name} holds several backbones, {names}: save the state dict of one of them to its own file"


def make_checkpoint(name: str, content: Any) -> Checkpoint:
    """Find the backbone in `content`, a state dict or nested dicts. Messages refer to it as `name`."""
    try:
        tensors = dict(search.iter_tensors(content))
    except RecursionError as error:
        raise UsageError(f"{name} holds a dict that contains itself: expected a state dict") from error
    if not tensors:
        is_dict = isinstance(content, dict) and not isinstance(content, Placeholder)
        description = "no named tensors" if is_dict else f"a {type(content).__name__}"
        raise UsageError(f"{name} holds {description}: expected a state dict, or a training checkpoint with one")
    has_convolution = any(search.is_convolution(*item) for item in tensors.items())
    if not has_convolution and (key := next(filter(TOKEN_EMBEDDING_PATTERN.search, tensors), None)):
        raise UsageError(f"{name} holds a text model, with {key} and no convolution: expected an image backbone")
    prefixes = search.find_backbone_prefixes(tensors)
    prefix, ambiguous_prefixes = (prefixes[0], []) if len(prefixes) == 1 else ("", prefixes)
    conventions = infer_conventions(name, content, tensors, prefix)
    return Checkpoint(name, content, tensors, prefix, ambiguous_prefixes, conventions)


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors or PyTorch file without executing anything in it."""
    return make_checkpoint(str(path), load_file(path))
