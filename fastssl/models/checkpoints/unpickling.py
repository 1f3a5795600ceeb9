"""A `pickle_module` for `torch.load` that never imports or calls a global that the file references.

`weights_only=True` cannot read training checkpoints, even with `safe_globals`: it rejects subclasses of dict and list,
and pickle protocols above 2. Here, every global other than a tensor constructor or OrderedDict is a `Placeholder`.
"""

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor

from fastssl.runtime import torch_internals

MAX_EXPANDED_ELEMENTS = 1 << 24  # of a tensor that is larger than its storage, because a stride is 0


class Placeholder(dict):
    """Replaces an object of an unknown class, and only stores its items and attributes."""

    dtype = torch.uint8  # torch reads this attribute of an unknown storage class
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder()

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None:
        """Discard the items of a list subclass."""

    append = extend

    @property
    def attributes(self) -> dict[str, Any]:
        return self.state if isinstance(self.state, dict) else {}


def _rebuild_tensor(storage: Any, offset: int, shape: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    stored_count, element_count = storage.untyped().nbytes() // storage.dtype.itemsize, math.prod(shape)
    last_index = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    if element_count and (last_index >= stored_count or element_count > max(stored_count, MAX_EXPANDED_ELEMENTS)):
        raise pickle.UnpicklingError(f"a tensor of shape {list(shape)} has only {stored_count:,} stored elements")
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped(), offset, shape, stride)


def _load_persistent_id(load_storage: Callable[[Any], Any], identifier: Any) -> Any:
    """Pass only storages to torch. For a module's class, its legacy readers compare sources and may write a patch."""
    if not isinstance(identifier, tuple) or identifier[0] == "storage":
        return load_storage(identifier)
    return identifier[1] if identifier[0] == "module" else identifier[0]


class Unpickler(pickle.Unpickler):
    def load(self) -> Any:
        if load_storage := getattr(self, "persistent_load", None):  # `torch.load` assigns it
            self.persistent_load = partial(_load_persistent_id, load_storage)  # type: ignore[method-assign, assignment]
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        """Return a new function or class on each call, because a pickle can set attributes on the result."""
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return OrderedDict  # immutable
            case path if path in torch_internals.PICKLED_TENSOR_CONSTRUCTORS:
                return lambda *arguments: _rebuild_tensor(*arguments)
            case path if path in torch_internals.PICKLED_PARAMETER_CONSTRUCTORS:
                return lambda tensor, *_: tensor
            case torch_internals.PICKLED_SUBCLASS_CONSTRUCTOR:
                return lambda rebuild, _, arguments, state: rebuild(*arguments)
            case (
                "torch.FloatStorage" | "torch.DoubleStorage" | "torch.HalfStorage" | "torch.LongStorage"
            ):  # in tar files
                return torch.serialization.StorageType(name)
        return type(name, (Placeholder,), {})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()
