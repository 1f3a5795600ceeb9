"""The stored description of what a fine-tuned run predicts."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

TaskKind = Literal["classification", "multi_label", "segmentation"]


class TaskSpec(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: TaskKind
    """`multi_label` predicts each class whose logit is positive. The others predict the argmax."""
    class_names: tuple[str, ...]
    """The name of each logit."""
    mask_values: tuple[int, ...] | tuple[tuple[int, int, int], ...] = ()
    """For segmentation, each class's value in the user's mask files: all integers, or all RGB colours."""

    @property
    def is_segmentation(self) -> bool:
        return self.kind == "segmentation"
