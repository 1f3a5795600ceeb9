"""`fastssl.finetune`: selects a supervised method and its recipe, and calls `train`."""

from pathlib import Path
from typing import Any

from torch import nn

from fastssl.config import recipes
from fastssl.config.methods import CLASSIFICATION, SEGMENTATION, SUPERVISED_METHODS
from fastssl.config.schema import DataConfig
from fastssl.engine.loggers import MetricsCallback
from fastssl.runs.arguments import TrainArguments, make_mismatch_error
from fastssl.runs.datasets import open_config_dataset
from fastssl.runs.run_directory import RunDirectory
from fastssl.training.finetuning.default_teacher import NO_TEACHER, select_default_teacher
from fastssl.training.train import train
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.utils.url_arguments import accept_urls

FINETUNE_RECIPE = "finetune"


def _infer_options(recipe: str | Path, options: dict[str, Any], task: str | None) -> dict[str, Any]:
    """Return the method and any default teacher. The data is prepared as by `train`, which finds it in the cache."""
    names = [*DataConfig.model_fields, "size", "minutes", "device", *(("init", "backbone") * ("init" in options))]
    arguments = TrainArguments.parse(recipe, None, {name: options.get(name) for name in names})
    config = recipes.load_recipe(recipe, **arguments.options)
    dataset = open_config_dataset(config)
    method = task or (SEGMENTATION if dataset.manifest.mask_classes else CLASSIFICATION)
    if method == SEGMENTATION or "teacher" in recipes.merge_options(recipe) | options:
        return {"method": method}
    return {"method": method} | select_default_teacher(config, dataset)


@accept_urls("out")
def finetune(
    model: str | Path | nn.Module,
    data: Any,
    out: str | Path | None = None,
    *,
    task: str | None = None,
    recipe: str | Path | None = None,
    callback: MetricsCallback | None = None,
    **options: Any,
) -> Path:
    """Train a classifier or a segmenter, or resume the one in `out`, and return the run directory.

    Args:
        model: A run, a checkpoint file, a pretrained model, or an `nn.Module` that returns pooled features.
        data: Images with labels or masks, in any form that `train` accepts.
        out: The run directory. The default is a new directory under runs/.
        task: "classification" or "segmentation". The default is segmentation if `data` has masks.
        recipe: A TOML file with `base = "finetune"`. The default is that built-in recipe.
        callback: Called with each row of metrics.jsonl, as a dict.
        **options: The options of `train`, such as `size`, `minutes` and `devices`. `teacher` labels the
            unlabelled images of a classifier. It is "dinov2" if they are the majority, and "none" ignores them.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if options.get("teacher") in (NO_TEACHER, [NO_TEACHER]):
        options["teacher"] = ()
    is_module = isinstance(model, nn.Module)
    for name in ("init", "method", *["backbone"] * is_module):
        if name in options:
            raise UsageError(f"finetune sets {name} from its model and its task: remove {name}=")
    if task not in (None, *SUPERVISED_METHODS):
        raise UsageError(f"--task is {task!r}, expected {' or '.join(SUPERVISED_METHODS)}")
    options |= {"data": data} | ({"backbone": model} if is_module else {"init": str(model)})
    if out and RunDirectory(out).spec_path.exists():
        if (spec := RunDirectory(out).load_spec()).task is None:
            raise make_mismatch_error(out, ["it is not a run of finetune"])
        return train(recipe, out, callback=callback, **options | {"method": task or spec.config.objective.method})
    recipe = recipe or FINETUNE_RECIPE
    return train(recipe, out, callback=callback, **_infer_options(recipe, options, task) | options)
