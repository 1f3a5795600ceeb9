"""Measures the time to reach lightly-train's distillation accuracy, with the same student, teacher, images and cores.

On the CPU, DINOv2-S is distilled into a pretrained ResNet-18 on 70% of the images, and scored 10-shot on the rest.
lightly-train is AGPL-licensed: install it in a separate environment, and pass that interpreter as --peer-python.
Other options go to `fastssl train`. fastssl's runs double in length until one is as accurate as the baseline.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
from sklearn.model_selection import train_test_split
from timm.models._hub import save_for_hf

import fastssl
from fastssl.runtime import hardware
from timing import Row, format_record, run_timed

STUDENT = "resnet18.a1_in1k"
TEACHER = "vit_small_patch14_dinov2.lvd142m"
SIZE = 96
TEST_FRACTION = 0.3
# lightly-train's defaults, except for the size and bf16, which fastssl also uses.
BASELINE_SCRIPT = f"""
import sys, lightly_train, timm
data, out, epochs, workers = sys.argv[1:]
teacher = timm.create_model({TEACHER!r}, pretrained=True, img_size={SIZE}, dynamic_img_size=True, dynamic_img_pad=True)
lightly_train.pretrain(
    out=out, data=data, model=timm.create_model({STUDENT!r}, pretrained=True), method_args={{"teacher": teacher}},
    epochs=int(epochs), transform_args={{"image_size": ({SIZE}, {SIZE})}}, precision="bf16-mixed",
    accelerator="cpu", num_workers=int(workers),
)
"""


def split_source(source: Path, directory: Path) -> None:
    files = sorted(source.glob("*/*"))
    parts = train_test_split(
        files, test_size=TEST_FRACTION, random_state=0, stratify=[file.parent.name for file in files]
    )
    for name, part in zip(("train", "test"), parts, strict=True):
        for file in part:
            (directory / name / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, directory / name / file.parent.name)


def run_baseline(python: str, epochs: int, temp_directory: Path) -> Row:
    worker_count = 0 if torch.get_num_threads() == 1 else torch.get_num_threads()
    times = run_timed(
        [
            python,
            "-c",
            BASELINE_SCRIPT,
            temp_directory / "data/train",
            temp_directory / "peer",
            str(epochs),
            str(worker_count),
        ]
    )
    preprocessing: dict[str, Any] = {"input_size": (3, SIZE, SIZE), "crop_pct": 1.0, "interpolation": "bilinear"}
    student = timm.create_model(STUDENT, pretrained_cfg_overlay=preprocessing)
    student.load_state_dict(torch.load(temp_directory / "peer/exported_models/exported_last.pt"))
    save_for_hf(student, f"{temp_directory}/peer/timm", safe_serialization=True)
    scores = fastssl.eval(f"local-dir:{temp_directory}/peer/timm", data=temp_directory / "data", shots=10)
    return {"contender": f"lightly-train, {epochs} epochs", **times, "few_shot": scores["few_shot"]}


def run_fastssl(steps: int, options: list[str], temp_directory: Path) -> Row:
    """Train from the source files, with an empty cache."""
    os.environ["FASTSSL_HOME"] = str(temp_directory / f"home{steps}")
    run = temp_directory / f"run{steps}"
    shared_flags = [f"--backbone={STUDENT}", "--init=pretrained", f"--teacher={TEACHER}", f"--size={SIZE}"]
    run_flags = [f"--data={temp_directory}/data", f"--max-steps={steps}", f"--out={run}", *options]
    times = run_timed([sys.executable, "-m", "fastssl", "train", *shared_flags, *run_flags])
    scores = fastssl.eval(run, shots=10)
    name = " ".join([f"fastssl --max-steps {steps}", *options])
    return {"contender": name, **times} | {key: scores[key] for key in ("few_shot", "start_few_shot")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", type=Path, help="a directory with a subdirectory for each class")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--peer-epochs", type=int, default=15)
    parser.add_argument("--steps", type=int, nargs="+", default=[40, 80, 160, 320, 640])
    parser.add_argument("--json", type=Path, default=Path("distillation.json"))
    args, options = parser.parse_known_args()
    os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
    with tempfile.TemporaryDirectory() as temp_path:
        temp_directory = Path(temp_path)
        os.environ["FASTSSL_HOME"] = str(temp_directory / "home")
        split_source(args.source, temp_directory / "data")
        rows = [run_baseline(args.peer_python, args.peer_epochs, temp_directory)]
        record: dict[str, Any] = {
            "environment": hardware.describe_environment(hardware.resolve_device("auto")),
            "rows": rows,
        }
        for steps in args.steps:
            print(rows[-1], flush=True)
            rows.append(run_fastssl(steps, options, temp_directory))
            args.json.write_text(format_record(record))
            if rows[-1]["few_shot"] >= rows[0]["few_shot"]:
                print(rows[-1], f"{rows[0]['cpu_seconds'] / rows[-1]['cpu_seconds']:.1f} times faster")
                break


if __name__ == "__main__":
    main()
