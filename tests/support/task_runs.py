"""Fine-tuned runs with random heads, and a runner for the code that `export` prints."""

import json
import shutil
import sys
from pathlib import Path

import torch

from fastssl.config.task_spec import TaskSpec
from fastssl.inference.encoders import load_encoder
from fastssl.inference.predictors.outlier_detector import OutlierDetector, quantize_features
from fastssl.inference.task_model import load_task_model
from fastssl.models.backbones import build_backbone
from fastssl.models.task_heads import build_task_head
from fastssl.models.weights import save_weights
from fastssl.runs.run_directory import RunDirectory
from support.helpers import run_command

CLASS_NAMES = ("Class 1", "=b, c", 'größe "3"')
# An import of a name whose module is None raises ImportError.
BLOCK_IMPORTS = (
    "import sys\nsys.modules.update(dict.fromkeys(['torch', 'fastssl', 'fastssl_pipelines', 'onnx', 'cv2']))\n"
)


def make_task_run(run, kind, mask_values=(), class_names=CLASS_NAMES, **spec_fields):
    """Copy `run` to the directory `kind`, with a random head whose predictions depend on the input."""
    directory = RunDirectory(shutil.copytree(run, Path(kind)))
    task = TaskSpec(kind=kind, class_names=class_names, mask_values=mask_values)
    spec = directory.load_spec().model_copy(update={"task": task, **spec_fields})
    if spec.channel_count != spec.backbone.bands:
        spec = spec.model_copy(update={"backbone": spec.backbone.model_copy(update={"bands": spec.channel_count})})
        network = build_backbone(spec.backbone)
        for _ in range(20):  # estimates the BatchNorm statistics
            network(torch.randn(4, spec.channel_count, spec.image_size, spec.image_size))
        save_weights(directory.weights_path, network)
    directory.spec_path.write_text(spec.model_dump_json())
    head = build_task_head(task, load_encoder(directory.path).backbone, spec.image_size, spec.channel_count)
    for parameter in head.parameters():
        if parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter)
    save_weights(directory.head_weights_path, head)
    return directory.path


def add_outlier_detector(run):
    """Give the classifier `run` a detector of random features."""
    features = torch.randn(20, load_task_model(run).network.head.in_features)
    detector = OutlierDetector(quantize_features(features), 3, 0.5, 0.05)
    RunDirectory(run).outlier_detector_path.write_text(detector.serialize())
    return detector


def evaluate_without_torch(usage, expression):
    """Run `usage` in a process that cannot import torch or fastssl, and return the JSON value of `expression`."""
    result = run_command(
        [sys.executable, "-c", f"{BLOCK_IMPORTS}{usage}\nimport json\nprint(json.dumps({expression}))"]
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])
