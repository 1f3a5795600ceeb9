"""What a run stores about a loss term that was passed as a class. Its name is a label, and is never imported."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypedDict

from pydantic import AfterValidator, Field

from fastssl.config.methods import CUSTOM_METHOD


def _check_area(area: tuple[float, ...]) -> tuple[float, ...]:
    if area and not (len(area) == 2 and 0 < area[0] <= area[1] <= 1):
        raise ValueError("expected a minimum and a maximum between 0 and 1")
    return area


class ViewGroupSpec(TypedDict):
    name: str
    view_count: Annotated[int, Field(ge=1, le=32)]
    scale: Annotated[float, Field(gt=0, le=1)]
    area: Annotated[tuple[float, ...], AfterValidator(_check_area)]  # empty for the default, since TOML has no null
    is_projected: bool


class CustomLossSpec(TypedDict):
    """The class attributes of a `LossTerm` that determine a run's views and cost, which need no class to compute."""

    name: Annotated[str, Field(pattern=r"^\w+$")]
    attributes: dict[str, str]  # the `repr` of each hyperparameter
    view_count: Annotated[int, Field(ge=2, le=32)]
    view_groups: tuple[ViewGroupSpec, ...]
    warp: Literal["none", "affine", "homography"]
    requires_ema_targets: bool


def format_loss_arguments(method: str, losses: Sequence[CustomLossSpec]) -> str:
    """Return the arguments of `fastssl.train` that name `losses`, such as "method=A, losses=[B]"."""
    names = [loss["name"] for loss in losses]
    arguments = [f"method={names.pop(0)}"] if method == CUSTOM_METHOD else []
    return ", ".join([*arguments, f"losses=[{', '.join(names)}]"] if names else arguments)
