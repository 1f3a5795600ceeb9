"""Three ranks on two simulated nodes divide a teacher's pass, evaluation and `embed`. One job serves all checks."""

import json
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from fastssl.runtime.distributed import SINGLE_PROCESS
from support import rank_work
from support.helpers import read_metrics, run_command
from support.images import encode_tiff, make_file_names, make_mask_files, make_noise_files, write_files

pytestmark = pytest.mark.slow
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def write_sources():
    names = make_file_names("train/a", "train/b", "test/a", "test/b", count=20)
    masks = make_mask_files([name.replace(".png", "_mask.png") for name in names])
    write_files(Path("photos"), make_noise_files(names) | masks)
    pages = np.random.default_rng(0).integers(0, 256, (4, 3, 20, 24), dtype=np.uint8)
    files = {f"{index}.tif": encode_tiff(stack, photometric="minisblack") for index, stack in enumerate(pages)}
    write_files(Path("pages"), files | {"8.png": b"corrupt", "9.png": b"corrupt"})  # all of the last rank's files
    np.savez("pair.npz", images=pages[:2])  # fewer images than ranks


def test_three_ranks_match_one_process(tiny, finished_run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("model").symlink_to(finished_run)
    write_sources()
    options = tiny | {"batch_size": 6}
    job = run_command([*TORCHRUN, "--nproc-per-node", "3", rank_work.__file__, json.dumps(options)])
    assert job.returncode == 0, job.stderr
    assert job.stderr.count("Skipped 2 of 14 images") == 1
    ranks = [torch.load(f"rank{rank}.pt", weights_only=False) for rank in range(3)]
    torch.set_num_threads(1)
    expected = rank_work.collect_inference_results(options, SINGLE_PROCESS, expected_counts := Counter())

    for results in ranks:
        for actual_array, expected_array in zip(results["teacher"], expected["teacher"], strict=True):
            np.testing.assert_array_equal(actual_array, expected_array)
        assert results["scores"] == expected["scores"] and {"knn", "miou", "start_linear"} <= results["scores"].keys()
    for name in ("photos", "cached", "pages", "prepared", "pair"):
        actual_arrays, expected_arrays = np.load(f"3-{name}.npz"), np.load(f"1-{name}.npz")
        assert actual_arrays.keys() == expected_arrays.keys()
        for key, array in expected_arrays.items():
            if array.dtype.kind == "f":
                np.testing.assert_allclose(actual_arrays[key], array, rtol=2e-3, atol=1e-5)
            else:
                np.testing.assert_array_equal(actual_arrays[key], array)
    assert read_metrics(Path("3-run"))[-1]["knn"] == read_metrics(Path("1-run"))[-1]["knn"]
    assert Path("3-run/eval.json").exists() and Path("3-run/report.html").exists()

    counts = [results["counts"] for results in ranks]
    for key in ("teacher", "embed"):
        assert sum(count[key] for count in counts) == expected_counts[key]
    for key in ("teacher", "embed", "eval", "final"):  # calibration and the report are not divided
        assert all(0 < count[key] < 0.85 * expected_counts[key] for count in counts), (key, counts, expected_counts)

    # The 20 BatchNorm layers of ResNet-18 and one of the projector, for each network, and one of the predictor.
    assert (counts[0]["lockstep"], counts[0]["sequential"]) == (22, 4 * 21 + 1)
    assert counts[0]["lockstep loss"] == counts[0]["sequential loss"]

    # The polls are after steps 1, 3, 7 and 15.
    stops = {(count["steps"], count["host reductions"], count["exit code"]) for count in counts}
    assert stops == {(15, 4, 128 + signal.SIGTERM)}
    assert torch.load("stopped/checkpoint.pt", weights_only=True)["step"] == 15
