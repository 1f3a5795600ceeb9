"""No output replaces an input, a run's file, or a file that the same command did not write."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fastssl import cli
from support.helpers import make_flags
from support.images import make_image_files, write_files


@pytest.fixture
def run_cli(finished_run, tiny, tmp_path):
    shutil.copytree(finished_run, "A")
    shutil.copytree(finished_run, "B")
    write_files(tmp_path / "p", make_image_files(""))
    np.savez("d.npz", images=np.zeros((4, 8, 8, 3), np.uint8))
    Path("custom.toml").write_text("seeds = 1\n[rows]\nplain = { eval_every = 1 }")

    def run_line(line):
        cli.main(line.split() + (make_flags(**tiny) if line.startswith("reproduce") else []))

    return run_line


@pytest.mark.parametrize(
    ("line", "existing_path", "reason"),
    [
        ("embed A d.npz --out d.npz", "d.npz", "is an input"),
        ("embed A d.npz --out p/../d.npz", "d.npz", "is an input"),
        ("embed A . --out d.npz", "d.npz", "did not write"),
        ("embed A p --out B/findings.npz", "B/findings.npz", "belongs to a run"),
        ("preview --data p --out p/0.png", "p/0.png", "did not write"),
        ("export A --out B/backbone.safetensors", "B/backbone.safetensors", "belongs to a run"),
        ("export A --out A/start.safetensors", "A/start.safetensors", "belongs to a run"),
        ("export A --out custom.onnx", "custom.onnx", "did not write"),
        ("report A --out B/report.html", "B/report.html", "belongs to a run"),
        ("report A B", "comparison.html", "did not write"),
        ("reproduce custom.toml --out .", "custom.md", "did not write"),
        ("reproduce custom.toml --out .", "custom.csv", "did not write"),
        ("reproduce custom.toml --out .", "custom-curves.png", "did not write"),
    ],
)
def test_output_is_rejected_and_existing_file_is_unchanged(run_cli, capsys, line, existing_path, reason):
    if not Path(existing_path).exists():
        Path(existing_path).write_text("user content")
    original_bytes = Path(existing_path).read_bytes()
    with pytest.raises(SystemExit, match="2"):
        run_cli(line)
    error_output = capsys.readouterr().err
    assert (
        reason in error_output and "--overwrite" in error_output and Path(existing_path).read_bytes() == original_bytes
    )


@pytest.mark.parametrize(
    ("line", "output_path"),
    [
        ("embed A p --out e.npz", "e.npz"),
        ("preview --data p --out p/views.png", "p/views.png"),
        ("export A --out A/model.safetensors", "A/model.safetensors"),
        pytest.param("export A --out model.onnx", "model.onnx", marks=pytest.mark.slow),
        pytest.param("report A B", "comparison.html", marks=pytest.mark.slow),
        ("report A", "A/report.html"),
        pytest.param("reproduce custom.toml --out .", "custom.md", marks=pytest.mark.slow),
    ],
)
def test_overwrite_is_needed_only_once(run_cli, line, output_path):
    Path(output_path).write_text("user content")
    run_cli(f"{line} --overwrite")
    first_inode = Path(output_path).stat().st_ino
    run_cli(line)
    assert Path(output_path).stat().st_ino != first_inode and Path(output_path).stat().st_size > 100


def test_export_cannot_create_weights_file_of_a_run(run_cli):
    Path("B/backbone.safetensors").unlink()
    with pytest.raises(SystemExit, match="2"):
        run_cli("export A --out B/backbone.safetensors")
    assert not Path("B/backbone.safetensors").exists()
