"""Run the commands and code of the documentation on small inputs, and check its links and generated pages."""

import csv
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import fastssl
from fastssl import cli
from fastssl.commands.parser import parse_arguments
from fastssl.config import recipes
from fastssl.models import pretrained
from fastssl_pipelines.sources import synthetic
from support.cifar_files import write_batches
from support.helpers import make_flags, read_csv_rows, read_metrics, run_command
from support.images import encode_tiff, make_file_names, make_image_files, make_noise_files, write_files
from support.task_runs import evaluate_without_torch

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
TUTORIAL = "docs/tutorial.md"


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def read_commands(page):
    """Return the arguments of each `fastssl` command on `page`."""
    lines = [shlex.split(line, comments=True) for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    return [arguments[1:] for arguments in lines if arguments[:1] == ["fastssl"]]


def shrink_command(arguments):
    """Return a documented command with options that limit its training to two small steps."""
    if arguments[0] not in ("train", "reproduce"):
        return arguments
    options = ["--batch-size", "4", "--devices", "1"]
    options += [] if "pretrained" in arguments else ["--backbone", "convnet"]  # `convnet` has no pretrained weights
    options += [] if "--teacher" in arguments else ["--hidden", "16"]
    if "--epochs" in arguments:
        index = arguments.index("--epochs")
        arguments = arguments[:index] + arguments[index + 2 :]
    return [*arguments, *options, "--max-steps", "2"]


@pytest.fixture
def small_pretrained_models(monkeypatch):
    """Build the documented architectures with random weights, instead of downloading them."""

    def create_model(name, spec):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return timm.create_model(
                name, num_classes=0, **spec.timm_arguments, **{"depth": 1} if "vit" in name else {}
            )

    monkeypatch.setattr(pretrained, "create_pretrained_model", create_model)


@pytest.fixture
def photos():
    write_files(Path("photos"), make_image_files("", count=12))


@pytest.fixture
def small_cifar10(tmp_path):
    fastssl.prepare("cifar10", shutil.make_archive("cifar-10-python", "gztar", write_batches(tmp_path / "batches")))


def test_reference_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))["render_pages"]().items():
        assert path.read_text() == text, "run `python docs/generate_reference.py`"


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_documented_commands_parse():
    for arguments in (arguments for page in PAGES for arguments in read_commands(page) if arguments != ["--version"]):
        assert parse_arguments(arguments)["command"] == arguments[0]


def run_tutorial(capsys, transform_command=list):
    """Run the tutorial's commands, and return their combined standard output."""
    Path("shapes.toml").write_text(read_code_blocks(TUTORIAL, "toml")[0])
    for arguments in read_commands(TUTORIAL):
        cli.main(transform_command(arguments))
    exec(read_code_blocks(TUTORIAL, "python")[0], {})
    return capsys.readouterr().out


def get_tutorial_scores_block():
    return next(block for block in read_code_blocks(TUTORIAL, "text") if "10-shot" in block)


def test_tutorial_prints_the_documented_table(capsys, monkeypatch):
    def mask_numbers(text):
        return " ".join(re.sub(r"\d[\d,.]*", "N", text).split())

    monkeypatch.setattr(synthetic, "SPLIT_SIZES", {"train": 150, "test": 50})
    output = run_tutorial(capsys, shrink_command)
    assert all(mask_numbers(line) in mask_numbers(output) for line in get_tutorial_scores_block().splitlines())


@pytest.mark.slow
def test_tutorial_reaches_the_documented_accuracy(capsys):
    output = run_tutorial(capsys)
    actual, expected = (
        [float(score) for score in re.findall(r"(\d+\.\d\d)% \(", text)]
        for text in (output, get_tutorial_scores_block())
    )
    assert actual == pytest.approx(expected, abs=10)  # precision and thread count differ between machines


@pytest.fixture
def small_camvid():
    """Random images and masks in CamVid's layout, where the value 11 is void."""
    rng = np.random.default_rng(0)
    for split, image_count in {"train": 16, "test": 4}.items():
        for index in range(image_count):
            mask = rng.choice([0, 1, 2, 11], (4, 4)).repeat(8, 0).repeat(8, 1)
            for directory, pixels in {split: rng.integers(256, size=(32, 32, 3)), f"{split}annot": mask}.items():
                Path("CamVid", directory).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype(np.uint8)).save(f"CamVid/{directory}/{split}{index}.png")


@pytest.mark.parametrize(
    "page",
    [
        "docs/data.md",
        "docs/recipes.md",
        *(
            pytest.param(page, marks=pytest.mark.slow)
            for page in ("README.md", "docs/training.md", "docs/scaling.md", "docs/reproducing.md")
        ),
    ],
)
def test_commands(page, photos, small_camvid, small_cifar10, small_pretrained_models):
    write_files(Path("new-photos"), make_noise_files(make_file_names("")))
    commands = read_commands(page)
    assert commands
    for arguments in commands:
        cli.main(shrink_command(arguments))
        assert "--out" not in arguments or Path(arguments[arguments.index("--out") + 1]).exists()


@pytest.mark.slow
def test_finetuning_commands(photos, small_camvid, small_pretrained_models, capsys):
    write_files(Path("labelled"), make_noise_files([f"{name}/{index}.png" for name in "ab" for index in range(12)]))
    cells = itertools.cycle(["cat|dog", "dog", "[]"])
    rows = [f"{path.relative_to('photos')},{next(cells)}" for path in Path("photos").rglob("*.*")]
    Path("tags.csv").write_text("\n".join(["file,tags", *rows]))
    for arguments in read_commands("docs/finetuning.md"):
        if "--minutes" in arguments:
            arguments[arguments.index("--minutes") + 1] = "0.01"
        elif arguments[0] == "finetune":
            arguments += ["--max-steps", "2", *["--teacher-size", "28"] * ("--teacher" in arguments)]
        cli.main(arguments + ["--size", "32"] * (arguments[0] == "finetune"))
        assert "--out" not in arguments or Path(arguments[arguments.index("--out") + 1]).exists()
        output = capsys.readouterr().out
        if arguments[0] == "export":
            Path("classifier.py").write_text(output)
    row = read_csv_rows("labels.csv")[0]
    shutil.copy(Path("photos", row["name"]), "new.jpg")
    code = read_code_blocks("docs/finetuning.md", "python")[0]
    label, confidence = evaluate_without_torch(code, "[label, confidence]")
    assert (label, confidence) == (row["label"], pytest.approx(float(row["confidence"]), abs=1e-3))


@pytest.mark.slow
def test_tiling_commands():
    scene = np.random.default_rng(0).integers(0, 9000, (13, 300, 512), dtype=np.uint16)
    write_files(Path("scenes"), {"a.tif": encode_tiff(scene, photometric="minisblack", planarconfig="separate")})
    for arguments in read_commands("docs/images.md"):
        cli.main(shrink_command(arguments) + ["--size", "16"] * (arguments[0] == "train"))
    assert len(json.loads(Path("runs/scenes/run.json").read_text())["mean"]) == 13
    assert "a.tif#x256,y44" in np.load("tiles.npz")["names"]


@pytest.mark.slow
def test_pretrained_model_commands(small_pretrained_models):
    write_files(Path("photos"), make_image_files("a", "b", count=12))
    for arguments in read_commands("docs/pretrained.md"):
        cli.main(shrink_command(arguments))
    assert "few_shot" in json.loads(Path("runs/distilled/eval.json").read_text())


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("FASTSSL_DOWNLOADS"), reason="set FASTSSL_DOWNLOADS to download real weights")
def test_a_released_checkpoint_is_continued_and_exported_back():
    write_files(Path("photos"), make_image_files("a", "b", count=12))
    dino = timm.create_model("vit_small_patch16_224", num_classes=0, depth=2)  # DINO's release has timm's keys
    torch.save(dino.state_dict(), "dino_deitsmall16_pretrain.pth")
    for arguments in read_commands("docs/checkpoints.md"):
        limits = {
            "eval": "--size 56" * ("--data" in arguments),
            "train": "--size 112 --max-steps 2 --batch-size 4 --blend 1",
        }
        cli.main(arguments + limits.get(arguments[0], "").split())
    namespace = {}
    exec(read_code_blocks("docs/checkpoints.md", "python")[0], namespace)
    images = namespace["processor"](Image.open(next(Path("photos/a").iterdir())), return_tensors="pt").pixel_values
    features = namespace["model"](images).pooler_output
    torch.testing.assert_close(features, fastssl.load_backbone("runs/continued")(images), atol=1e-4, rtol=0)
    assert (features - fastssl.load_backbone("hf-hub:facebook/dinov2-small")(images)).abs().max() > 1e-3

    initial_weight = dino.blocks[-1].mlp.fc2.weight.clone()
    dino.load_state_dict(torch.load("continued-dino.pth"))
    assert not torch.equal(dino.blocks[-1].mlp.fc2.weight, initial_weight)
    torch.testing.assert_close(dino.blocks.state_dict(), fastssl.load_backbone("runs/dino").blocks.state_dict())


@pytest.mark.slow
def test_labeling_workflow(small_pretrained_models):
    write_files(Path("photos"), make_image_files("", count=40))
    for arguments in read_commands("docs/curation.md"):
        cli.main(shrink_command([argument.replace("./new-photos", "./photos") for argument in arguments]))
        if arguments[0] == "select":  # fill in the labels, as the reader would
            csv_path = Path(arguments[arguments.index("--out") + 1])
            rows = [row | {"label": "ab"[index % 2]} for index, row in enumerate(read_csv_rows(csv_path))]
            with csv_path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    labels = {row["name"]: row["label"] for row in read_csv_rows("predicted.csv")}
    assert len(labels) == 40 and set(labels.values()) == {"a", "b"}
    assert all(labels[row["name"]] == row["label"] for row in read_csv_rows("first.csv"))
    exec(read_code_blocks("docs/curation.md", "python")[0], {})


@pytest.mark.slow
def test_python_examples(photos, monkeypatch):
    monkeypatch.setattr(fastssl, "train", partial(fastssl.train, max_steps=2), raising=False)
    namespace = {}
    for block in read_code_blocks("docs/python.md", "python"):
        exec(block, namespace)
    assert namespace["out"].views.shape == (4, 64, 3, 32, 32) and not namespace["backbone"].training


@pytest.mark.slow
def test_custom_loss_examples(photos, monkeypatch):
    monkeypatch.setattr(fastssl, "train", partial(fastssl.train, max_steps=2), raising=False)
    namespace = {}
    for block in read_code_blocks("docs/losses.md", "python"):
        exec(block, namespace)
    assert -1 <= read_metrics(namespace["run"])[-1]["loss"] <= 1
    assert read_metrics(Path("runs/photos-simclr-1"))[-1]["equivariance_loss"] > 0


def test_recipe_file_example():
    Path("custom.toml").write_text(read_code_blocks("docs/recipes.md", "toml")[0])
    assert recipes.load_recipe("custom.toml", method="simclr").objective.temperature == 0.1


def test_experiment_file_example():
    Path("custom.toml").write_text(read_code_blocks("docs/reproducing.md", "toml")[0])
    assert len(fastssl.reproduce("custom.toml", dry_run=True).rows) == 12


@pytest.mark.slow
def test_lightly_example(monkeypatch, capsys):
    np.save("images.npy", np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8))
    monkeypatch.setattr(sys, "argv", ["example", "images.npy"])
    runpy.run_path(str(ROOT / "examples" / "lightly_with_augment.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 10 and np.isfinite(losses).all()


@pytest.mark.slow
def test_throughput_benchmark(tiny, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # compiling kornia takes a minute
    command = [
        sys.executable,
        ROOT / "bench" / "throughput.py",
        "--rounds",
        "1",
        "--seconds",
        "0.01",
        "--json",
        "--profile",
    ]
    record = json.loads(run_command([*command, *make_flags(**tiny)], check=True).stdout)
    stages = {"load", "plan", "render", "student", "teachers", "terms", "backward", "optimiser", "ema"}
    assert stages | {"whole step", "fastssl", "kornia", "torchvision, on the CPU"} <= {
        row["contender"] for row in record["rows"]
    }
    assert stages <= {event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]}


def test_slurm_example_requests_a_cpu_for_each_rank():
    (script,) = (block for block in read_code_blocks("docs/scaling.md", "bash") if "#SBATCH" in block)
    cpu_count, rank_count = (
        int(re.search(rf"{flag}[= ](\d+)", script)[1]) for flag in ("--cpus-per-task", "--nproc-per-node")
    )
    assert cpu_count >= rank_count
