"""Libraries that are imported on first use. They double the start-up time, and a `convnet` needs none of them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["hub", "timm", "vision_transforms"]


class _LazyModule:
    """Unlike `importlib.util.LazyLoader`, it imports no parent package, and leaves `sys.modules` as it is."""

    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module_name), name)


if TYPE_CHECKING:
    import huggingface_hub as hub
    import timm
    from torchvision.transforms.v2 import functional as vision_transforms
else:
    hub, timm = _LazyModule("huggingface_hub"), _LazyModule("timm")
    vision_transforms = _LazyModule("torchvision.transforms.v2.functional")
