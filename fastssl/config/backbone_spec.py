"""The stored description from which a run's backbone is rebuilt."""

from typing import Any

from pydantic import BaseModel, Field, field_validator

CUSTOM_MODULE_PREFIX = "module:"  # precedes the class name of a backbone that was passed as an nn.Module
TRANSFORMERS_PREFIX = "transformers:"  # precedes the `model_type` of a model of that library
# With these arguments, `timm.create_model` would read a file or a URL that a model's metadata names.
LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")


class BackboneSpec(BaseModel):
    name: str
    small_stem: bool = False
    stem_padding: int = Field(1, exclude_if=lambda padding: padding == 1)
    """The padding of the small stem, which is 2 in solo-learn."""
    arguments: dict[str, Any] = {}
    """The keyword arguments of `timm.create_model`."""
    patch: int = 1
    """The patch size, of which every view size is a multiple."""
    bands: int = 3
    transformers_config: dict[str, Any] | None = Field(None, exclude_if=lambda config: config is None)
    """What rebuilds a model of `transformers` without its source."""

    @field_validator("arguments")
    @classmethod
    def _check_argument_names(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in arguments:
            if not name.isidentifier() or name.startswith(LOADING_ARGUMENTS):
                raise ValueError(f"{name!r} is not an argument of an architecture")
        return arguments

    def has_architecture(self, name: str) -> bool:
        """Compare names without their tags, such as `.a1_in1k`."""
        return self.name.partition(".")[0] == name.partition(".")[0]

    @property
    def timm_arguments(self) -> dict[str, Any]:
        return self.arguments | ({} if self.bands == 3 else {"in_chans": self.bands})

    @property
    def is_transformers_model(self) -> bool:
        return self.transformers_config is not None

    @property
    def is_custom_module(self) -> bool:
        return self.name.startswith(CUSTOM_MODULE_PREFIX)
