"""The embedding and teacher caches, when they are corrupt, read-only or on a full disk."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import fastssl
from fastssl.inference import teacher_features
from fastssl.inference.cache import FeatureCache
from support.helpers import make_flags, run_command


def write_corruption(path, kind):
    content = bytearray(path.read_bytes())
    content[len(content) * 2 // 3] ^= 1
    path.write_bytes({"empty": b"", "truncated": content[: len(content) // 2], "bit": content}[kind])


def run_in_mount_namespace(setup_command, script):
    """Run the Python `script` after a shell command that changes the mounts of a private namespace."""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if run_command(["sh", "-c", shlex.join([*unshare, setup_command])]).returncode:
        pytest.skip("needs mount namespaces")
    return run_command([*unshare, f"{setup_command} && {shlex.join([sys.executable, '-c', script])}"])


@pytest.mark.parametrize("kind", ["empty", "truncated", "bit"])
@pytest.mark.parametrize("pattern", ["hashes-*", "vectors-*", "signatures-*", "index-*"])
def test_a_corrupt_embedding_cache_is_computed_again(model, photo_labels, batch_sizes, pattern, kind):
    expected = dict(np.load(fastssl.embed(model, "photos", "first.npz")))
    (path,) = Path("home/embeddings").glob(f"*/{pattern}")
    write_corruption(path, kind)
    for _ in range(2):
        np.testing.assert_equal(dict(np.load(fastssl.embed(model, "photos", "second.npz"))), expected)
    assert sum(batch_sizes) == (30 if pattern == "index-*" else 60)


@pytest.mark.parametrize("kind", ["empty", "truncated", "bit"])
def test_a_corrupt_teacher_table_or_part_is_computed_again(make_trainer, model, monkeypatch, kind):
    monkeypatch.setattr(teacher_features, "PART_IMAGE_COUNT", 32)
    monkeypatch.setattr(teacher_features, "FIRST_PART_IMAGE_COUNT", 32)

    def load_table():
        return np.array(make_trainer(teacher=model, method="byol").teacher_features[0].get_features("train"))

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(FeatureCache, "merge_parts", lambda *_: 1 / 0)
        load_table()
    (part,) = Path("home/features").glob("*/train/32.npy")
    expected = np.load(part)
    write_corruption(part, kind)
    np.testing.assert_array_equal(load_table()[32:64], expected)
    (table,) = Path("home/features").glob("*/train.npy")
    expected = np.load(table)
    write_corruption(table, kind)
    np.testing.assert_array_equal(load_table(), expected)


@pytest.mark.slow
def test_a_full_disk_gives_a_one_line_error_and_leaves_no_files(model, tiny_without_projector):
    """The sizes make each command fail at a different write: a cache part, then the table or the output."""
    Path("disk").mkdir()
    train = ["train", *make_flags(**tiny_without_projector, teacher=model)]
    embed = ["embed", model, tiny_without_projector["data"], "--out", "disk/embeddings.npz"]
    script = f"""
import os, pathlib, subprocess
from fastssl import cli
os.environ["FASTSSL_HOME"] = "disk/home"
for arguments, size in [({train}, 8), ({train}, 20), ({embed}, 8), ({embed}, 140), ({embed}, 230)]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={{size}}k", "tmpfs", "disk"], check=True)
    try:
        cli.main(arguments)
    except SystemExit as exit:
        print(exit.code, sum(path.stat().st_size for path in pathlib.Path("disk").rglob("*") if path.is_file()))
"""
    result = run_in_mount_namespace("mount -t tmpfs tmpfs disk", script)
    assert result.stdout.splitlines() == ["1 0"] * 5, result.stderr
    assert result.stderr.count("fastssl: the disk is full") == 5 and "Traceback" not in result.stderr


@pytest.mark.slow
def test_commands_work_with_a_read_only_home(model, finished_run, tiny_without_projector, photo_labels):
    fastssl.embed(model, "photos", "expected.npz")
    Path("labels.csv").write_text("file,label\n" + "".join(f"{name},{label}\n" for name, label in photo_labels.items()))
    Path("temporary").mkdir()
    script = f"""
import tempfile, fastssl
tempfile.tempdir = "temporary"
fastssl.eval(fastssl.train(**{tiny_without_projector | {"max_steps": 2}}, teacher={model!r}, out="run"))
fastssl.embed({model!r}, "photos", "cached.npz")
fastssl.embed({os.fspath(finished_run)!r}, "photos", "computed.npz")
fastssl.select({model!r}, "photos", 3, out="selection.csv")
fastssl.predict({model!r}, "photos", labelled="labels.csv", out="predictions.csv")
"""
    result = run_in_mount_namespace("mount --bind home home && mount -o remount,bind,ro home", script)
    assert result.returncode == 0, result.stderr
    assert "Reusing the embeddings" in result.stderr and not list(Path("temporary").glob("fastssl-*"))
    np.testing.assert_equal(dict(np.load("cached.npz")), dict(np.load("expected.npz")))
