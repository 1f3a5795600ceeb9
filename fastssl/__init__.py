"""fastssl turns unlabelled images into a vision backbone. Each command is a function here too."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# Names load on first use, so that `fastssl --help` imports neither torch nor numba.
_MODULE_BY_NAME = {
    "Augment": "fastssl.augment",
    "ForwardOutputs": "fastssl.objectives.base",
    "LossContext": "fastssl.objectives.base",
    "LossTerm": "fastssl.objectives.base",
    "MultiTargetEMA": "fastssl.models.ema",
    "StorageError": "fastssl_pipelines.utils.errors",
    "UsageError": "fastssl_pipelines.utils.errors",
    "ViewGroup": "fastssl.objectives.base",
    "anomalies": "fastssl.curation.anomalies",
    "cache": "fastssl_pipelines.preparation.cache",
    "doctor": "fastssl.diagnostics",
    "embed": "fastssl.inference.embedding",
    "eval": "fastssl.evaluation.evaluator",
    "export": "fastssl.exporting.export",
    "finetune": "fastssl.training.finetune",
    "load_backbone": "fastssl.inference.encoders",
    "predict": "fastssl.curation.prediction",
    "prepare": "fastssl_pipelines.preparation.prepare",
    "preview": "fastssl.reports.preview",
    "report": "fastssl.reports.report",
    "reproduce": "fastssl.experiments.runner",
    "select": "fastssl.curation.selection",
    "similar": "fastssl.curation.similarity",
    "train": "fastssl.training.train",
    "warp": "fastssl.augment",
}

if TYPE_CHECKING:
    from fastssl.augment import Augment as Augment
    from fastssl.augment import warp as warp
    from fastssl.curation.anomalies import anomalies as anomalies
    from fastssl.curation.prediction import predict as predict
    from fastssl.curation.selection import select as select
    from fastssl.curation.similarity import similar as similar
    from fastssl.diagnostics import doctor as doctor
    from fastssl.evaluation.evaluator import eval as eval
    from fastssl.experiments.runner import reproduce as reproduce
    from fastssl.exporting.export import export as export
    from fastssl.inference.embedding import embed as embed
    from fastssl.inference.encoders import load_backbone as load_backbone
    from fastssl.models.ema import MultiTargetEMA as MultiTargetEMA
    from fastssl.objectives.base import ForwardOutputs as ForwardOutputs
    from fastssl.objectives.base import LossContext as LossContext
    from fastssl.objectives.base import LossTerm as LossTerm
    from fastssl.objectives.base import ViewGroup as ViewGroup
    from fastssl.reports.preview import preview as preview
    from fastssl.reports.report import report as report
    from fastssl.training.finetune import finetune as finetune
    from fastssl.training.train import train as train
    from fastssl_pipelines.preparation.cache import cache as cache
    from fastssl_pipelines.preparation.prepare import prepare as prepare
    from fastssl_pipelines.utils.errors import StorageError as StorageError
    from fastssl_pipelines.utils.errors import UsageError as UsageError
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'fastssl' has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return list(_MODULE_BY_NAME)
