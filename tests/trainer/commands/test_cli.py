import json
import re
import sys
from importlib import metadata

import pytest
import torch

import fastssl
from fastssl import cli
from fastssl.commands.parser import parse_arguments
from fastssl.config import recipes
from fastssl.config.errors import format_flag
from fastssl.config.train_config import OPTION_FIELDS
from fastssl.engine.step import TrainStep
from support.helpers import make_flags, run_command


def test_help_imports_neither_torch_nor_numba():
    result = run_command([sys.executable, "-X", "importtime", "-m", "fastssl", "train", "--help"], check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "fastssl.config.train_config" in imported and not imported & {"torch", "numba"}
    assert result.stdout.index("examples:") < result.stdout.index("--branches") < result.stdout.index("Optimiser")


def get_help(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        cli.main(list(arguments))
    return capsys.readouterr().out


def find_flags(text):
    return set(re.findall(r"--[a-z][a-z0-9-]+", text))


@pytest.fixture
def wide_terminal(monkeypatch):
    """Stop argparse from wrapping a flag at its hyphen."""
    monkeypatch.setenv("COLUMNS", "1000")


def test_train_help_is_short_and_its_examples_are_valid(capsys, wide_terminal):
    output = get_help(capsys, "train", "--help")
    assert "--help-all" in output and len(find_flags(output)) <= 40
    examples = re.findall(r"^  fastssl ([^#\n]+)", output, re.MULTILINE)
    assert examples
    for example in examples:
        options = parse_arguments(example.split())
        recipes.load_recipe(**{name: value for name, value in options.items() if name in OPTION_FIELDS})


@pytest.mark.parametrize("command", ["train", "reproduce"])
def test_help_all_lists_every_training_option(capsys, wide_terminal, command):
    assert find_flags(get_help(capsys, command, "--help-all")) >= set(
        map(format_flag, OPTION_FIELDS.keys() - {"losses"})
    )


def test_version(capsys):
    assert get_help(capsys, "--version") == f"fastssl {metadata.version('fastssl-trainer')}\n"


@pytest.mark.parametrize(
    ("us_line", "british_line"),
    [
        ("train --optimizer sgd --gray 0 --solarize=1", "train --optimiser sgd --grey 0 --solarise=1"),
        ("predict A B --out C --labeled D --labelled E", "predict A B --out C --labelled D E"),
    ],
)
def test_us_spellings_are_aliases(us_line, british_line):
    assert parse_arguments(us_line.split()) == parse_arguments(british_line.split())


def test_preview_help_lists_only_options_that_affect_views(capsys):
    output = get_help(capsys, "preview", "--help")
    assert "--min-area" in output and "--geo " in output and "--lr" not in output and "Optimiser" not in output
    assert parse_arguments(["preview", "--out", "a.png", "--lr", "1"])["lr"] == "1"


def test_flags_of_every_type_are_parsed():
    line = "train --decays 0.9 0.99 --no-clip --jitter 1 1 1 0 --size=48 --geo affine"
    options = parse_arguments(line.split())
    del options["command"]
    config = recipes.load_recipe(**options)
    assert (config.objective.decays, config.optimizer.clip) == ((0.9, 0.99), False)
    assert (config.views.jitter, config.views.size) == ((1, 1, 1, 0), 48)


def get_error_output(arguments, capsys):
    with pytest.raises(SystemExit) as exit:
        cli.main(arguments)
    assert exit.value.code
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "did you mean train"),
        ("train --branchs 3", "did you mean --branches"),
        ("train --branches", "expected one argument"),
        ("train --branches three", "--branches cannot be 'three'"),
        ("train --branches -1", "greater than or equal to 0"),
        ("train --branches 0", "--mix needs a target"),
        ("train --branches 0 --method dino", "DINO needs a target"),
        ("train --budget 1e308", "--budget cannot be '1e308'"),
        ("train --lr 1e300", "--lr cannot be"),
        ("train --warmup-epochs 1e308", "--warmup-epochs cannot be"),
        (f"train --max-steps 1{'0' * 400}", "--max-steps cannot be"),
        ("train --method moco", "choose one of byol, simclr, dino, vicreg, lejepa, none"),
        ("train --local-crops 2", "--local-crops does nothing in BYOL"),
        ("train --method vicreg --branches 2", "VICReg has no target"),
        ("train --freeze layer1", "matches no parameter: the backbone has 0, 1, 2, 3"),
        ("train --geo afine", "'affine'"),
        ("train --lr nan", "finite"),
        ("train --jitter 1 1", "too few"),
        ("train --method simclr --branches 3", "SimCLR has no target"),
        ("train --branches 3 --decays 0.9", "one for each"),
        ("train --recipe cpuu", "one of adapt, adapt-vit, byol"),
        ("train --data ./nowhere", "does not exist"),
        ("train --backbone resnet81", "did you mean resnet18"),
        ("train --backbone convnext_atto", "cannot set up convnext_atto for 16 px"),
        ("train --init nowhere.pt", "does not exist"),
        ("train --recipe byol --blur-radius 16", "does not fit a 16 px view"),
        ("train --precision fp16", "needs a GPU"),
        ("train --validation 67", "too few"),
        ("prepare cifar11", "one of cifar10"),
        ("prepare cifar10 --from nowhere", "does not exist"),
        ("prepare shapes --from .", "--from goes with"),
        ("prepare shapes --size 0", "too small"),
        ("eval nowhere", "is not a run"),
        ("export RUN --out model.bin", ".safetensors, .pt, .onnx or a slash"),
        ("embed RUN ./nowhere --out a.npz", "does not exist"),
        ("report . --out a.html", "is not a run"),
    ],
)
def test_usage_error_prints_one_line_and_writes_nothing(tiny, finished_run, tmp_path, capsys, line, message):
    command, *arguments = line.replace("RUN", str(finished_run)).split()
    output = get_error_output([command, *(make_flags(**tiny) if command == "train" else ()), *arguments], capsys)
    assert message in output and output.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_eval_prints_json(finished_run, capsys):
    cli.main(["eval", str(finished_run), "--json"])
    scores = json.loads(capsys.readouterr().out)
    assert scores == fastssl.eval(finished_run) and scores.keys() >= {"knn", "linear", "start_knn", "start_linear"}


def test_out_of_memory_prints_one_message(tiny, capsys, monkeypatch, tmp_path):
    copy_inputs = TrainStep.copy_inputs
    monkeypatch.setattr(
        TrainStep,
        "copy_inputs",
        lambda self, index, batch: copy_inputs(self, index, batch) if index < 3 else torch.empty(2**55),
    )
    output = get_error_output(["train", *make_flags(**tiny, checkpoint_every=2, out="run")], capsys)
    assert output.splitlines()[-1].startswith("fastssl: out of memory")
    assert torch.load(tmp_path / "run" / "checkpoint.pt", weights_only=True)["step"] == 2


@pytest.mark.slow
def test_doctor_reports_missing_compiler(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SystemExit, match="1"):
        cli.main(["doctor", "--device", "cpu"])
    output = capsys.readouterr().out
    assert "of torchvision" in output and "FAILED (there is no C++ compiler): install g++" in output


def test_script_joins_threads_runs_exit_handlers_and_flushes_output():
    code = """
import atexit, threading
from fastssl import cli
atexit.register(print, "handler")
threading.Timer(0.5, print, ["thread"]).start()
cli.run_script()"""
    lines = run_command([sys.executable, "-c", code, "cache"], check=True).stdout.splitlines()
    assert lines[-1] == "handler" and lines.count("handler") == lines.count("thread") == 1
