"""Times each command beside the script that a user would run instead, from the shell and in a warm Python process.

Each call starts with an empty FASTSSL_HOME, so that it reuses nothing but compiled kernels and downloaded weights.
Each measurement is saved to --out, and is not repeated.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import fastssl
from baselines import command_scripts
from baselines.command_scripts import BATCH_SIZE, IMAGE_SIZE, MODEL, SCRIPTS, SELECTED_COUNT, STEP_COUNT
from fastssl.config.errors import format_flag
from timing import ResultStore, Row, record_time

Call = tuple[list[Any], dict[str, Any]]  # the positional arguments and the options
INTERFACES = ("shell", "Python")
TRAINING_OPTIONS = {"size": IMAGE_SIZE, "batch_size": BATCH_SIZE}
SIMCLR_OPTIONS: dict[str, Any] = {
    "recipe": "byol",
    "method": "simclr",
    "stem": "stock",
    "max_steps": STEP_COUNT,
    **TRAINING_OPTIONS,
}


def _list_calls(source: Path, directory: Path, run: Path) -> dict[str, Call]:
    model_options = {"size": IMAGE_SIZE, "out": directory / "out.csv"}
    return {
        "prepare": ([source], {"out": directory / "data"}),
        "train": ([], {"data": source, **SIMCLR_OPTIONS, "out": directory / "run"}),
        "finetune": ([MODEL], {"data": source, "epochs": 1, **TRAINING_OPTIONS, "out": directory / "run"}),
        "eval": ([MODEL], {"data": source, "size": IMAGE_SIZE}),
        "embed": ([MODEL, source], model_options | {"out": directory / "out.npz"}),
        "predict": ([MODEL, source], model_options),
        "similar": ([MODEL, source], model_options),
        "select": ([MODEL, source], model_options | {"count": SELECTED_COUNT}),
        "anomalies": ([MODEL, source], model_options | {"normal": min(source.iterdir())}),
        "export": ([MODEL], {"out": directory / "out.safetensors"}),
        "preview": ([], {"data": source, "size": IMAGE_SIZE, "out": directory / "out.png"}),
        "report": ([run], {"out": directory / "out.html"}),
        "reproduce": (["claims"], {"data": source, "dry_run": True, "out": directory / "runs"}),
        "cache": ([], {}),
        "doctor": ([], {}),
    }


def _run_process(*arguments: Any) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def _time_command(command: str, interface: str, source: Path, run: Path) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FASTSSL_HOME"] = f"{directory}/home"
        arguments, options = _list_calls(source, Path(directory), run)[command]
        flags = [format_flag(key) + ("" if value is True else f"={value}") for key, value in options.items()]
        if interface == "shell":
            calls = {"fastssl": partial(_run_process, "-m", "fastssl", command, *arguments, *flags)}
            script = partial(_run_process, command_scripts.__file__, command, source, directory)
        else:
            calls = {"fastssl": partial(getattr(fastssl, command), *arguments, **options)}
            script = partial(SCRIPTS.get(command, print), source, Path(directory))
        result = {}
        for name, call in (calls | ({"script": script} if command in SCRIPTS else {})).items():
            with record_time() as times:
                call()
            result[name] = round(times["seconds"], 2)
        return result


def main() -> None:
    commands = list(_list_calls(Path(), Path(), Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+", help="directories of class directories, the smallest first")
    parser.add_argument("--commands", nargs="+", choices=commands, default=commands)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--out", type=Path, default=Path("commands.json"), help="the results file")
    args = parser.parse_args()
    store = ResultStore(args.out)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FASTSSL_HOME"] = f"{directory}/home"
        run = fastssl.train(data=args.sources[0], out=f"{directory}/run", **SIMCLR_OPTIONS)
        for command in args.commands:
            _time_command(command, "Python", args.sources[0], run)  # imports and compiles
            for source in args.sources:
                for interface in args.interfaces:
                    key = {"source": source.name, "interface": interface, "command": command}
                    store.get_or_compute(key, partial(_time_command, command, interface, source, run))


if __name__ == "__main__":
    main()
