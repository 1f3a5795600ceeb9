"""Distils DINOv2-S into a pretrained timm model with lightly-train, on the CPU, within a time budget.

bench/dense.py runs this script with the interpreter of a separate environment, because lightly-train is AGPL-licensed.
The method, optimiser, schedule and augmentations are its defaults. It writes student.pt and result.json to --out.
"""

import argparse
import json
import math
import os
import statistics
import time
from pathlib import Path
from typing import Any

# lightly-train's telemetry and albumentations' update check are disabled before their imports.
os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}

import lightly_train
import numpy as np
import timm
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

TIMM_TEACHER = "vit_small_patch14_dinov2.lvd142m"
TEACHER = "dinov2/vits14-noreg"
BATCH_SIZE = 16  # the default of 128 leaves too few steps on a CPU; lightly-train scales its learning rate to this
CALIBRATION_STEP_COUNT = 4


def save_teacher_weights(path: Path) -> None:
    """Save timm's weights in the layout of the DINOv2 repository, which adds an unused mask token."""
    state = timm.create_model(TIMM_TEACHER, pretrained=True).state_dict()
    torch.save(state | {"mask_token": torch.zeros_like(state["cls_token"][0])}, path)


def train_student(args: argparse.Namespace, step_count: int) -> tuple[torch.nn.Module, list[float]]:
    """Return the student after a schedule of `step_count` steps, and the seconds elapsed at the end of each step."""
    start_time = time.monotonic()
    elapsed_seconds: list[float] = []
    hook = register_optimizer_step_post_hook(lambda *_: elapsed_seconds.append(time.monotonic() - start_time))
    student = timm.create_model(args.student, pretrained=True, num_classes=0)
    student.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    image_count = len(list(args.images.iterdir()))
    batch_size = min(BATCH_SIZE, image_count)
    lightly_train.pretrain(
        out=args.out / "run",
        overwrite=True,
        data=args.images,
        model=student,
        method_args={"teacher": TEACHER, "teacher_weights": str(args.out / "teacher.pt")},
        transform_args={"image_size": (args.size, args.size)},
        epochs=math.ceil(step_count / (image_count // batch_size)),
        batch_size=batch_size,
        seed=args.seed,
        accelerator="cpu",
        precision=args.precision,
        num_workers=0,  # the networks occupy every core
        loggers={"jsonl": None, "tensorboard": None},
        callbacks=dict.fromkeys(("learning_rate_monitor", "model_checkpoint", "model_export")),
        trainer_args={"max_steps": step_count, "enable_checkpointing": False, "enable_model_summary": False},
    )
    hook.remove()
    return student, elapsed_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory that contains only the training images")
    parser.add_argument("--out", type=Path, required=True, help="an existing directory")
    parser.add_argument("--seconds", type=float, required=True, help="the time budget of the steps")
    parser.add_argument("--step-seconds", type=float, help="the duration of a step; by default it is measured first")
    parser.add_argument("--student", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--precision", choices=("32-true", "bf16-mixed"), default="32-true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    save_teacher_weights(args.out / "teacher.pt")
    step_seconds = args.step_seconds or statistics.median(np.diff(train_student(args, CALIBRATION_STEP_COUNT)[1]))
    cpu_start_time = time.process_time()
    student, elapsed_seconds = train_student(args, max(2, round(args.seconds / step_seconds)))
    result: dict[str, Any] = {
        "version": lightly_train.__version__,
        "steps": len(elapsed_seconds),
        "step_seconds": float(step_seconds),
        "seconds": elapsed_seconds[-1],
        "cpu_seconds": time.process_time() - cpu_start_time,
    }
    torch.save(student.state_dict(), args.out / "student.pt")
    (args.out / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
