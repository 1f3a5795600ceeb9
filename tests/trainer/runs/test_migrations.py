"""Data and runs that each release wrote. The archives are never made again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fastssl
from fastssl.runs.run_directory import RunDirectory
from fastssl_pipelines.storage.dataset import PreparedDataset
from support import small_networks  # noqa: F401  # the stored runs' backbones
from support.helpers import load_run_weights, read_metrics
from support.images import read_samples

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("archive", sorted(FIXTURES.glob("format-*.tar.xz")), ids=lambda path: path.name)
def test_data_and_runs_of_each_format_version_open(archive, tmp_path):
    """Each holds the same six images in both stores, a run stopped at step 2 of 4, and a finished one."""
    shutil.unpack_archive(archive, tmp_path, filter="data")
    for storage_format in ("beton", "wds"):
        samples = read_samples(PreparedDataset(tmp_path / storage_format))
        assert {name: (label, pixels.tolist()) for name, (_, label, pixels) in samples.items()} == {
            f"six.npz:images#{index}": (str(index % 2), (np.arange(192).reshape(8, 8, 3) * (index + 1) % 256).tolist())
            for index in range(6)
        }
    resumed = fastssl.train("stopped/config.toml", "stopped", data="beton")
    torch.testing.assert_close(
        load_run_weights(resumed), fastssl.load_backbone("finished").state_dict(), atol=1e-3, rtol=1e-2
    )
    assert "Nearest neighbours" in fastssl.report("finished").read_text()


@pytest.mark.parametrize("archive", sorted(FIXTURES.glob("runs-*.tar.xz")), ids=lambda path: path.name)
def test_stopped_runs_resume_to_the_losses_of_their_release(archive, tmp_path):
    """Each was stopped at step 3 of 7. They differ in method, optimiser and how the backbone was rewritten."""
    shutil.unpack_archive(archive, tmp_path, filter="data")
    for name, losses in json.loads(Path("losses.json").read_text()).items():
        assert len(read_metrics(tmp_path / name)) == 3
        assert not RunDirectory(name).load_spec().config.views.keep_highlights
        fastssl.train(out=name, data="data")
        assert [row["loss"] for row in read_metrics(tmp_path / name)] == pytest.approx(losses, rel=1e-4)
        assert set(fastssl.eval(name)) >= {"knn", "start_linear"}
    if Path("finished").exists():
        assert "Nearest neighbours" in fastssl.report("finished").read_text()
