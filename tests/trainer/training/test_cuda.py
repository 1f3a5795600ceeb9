"""Whole runs and commands on a GPU, as the defaults run them. The CPU's results are the oracle."""

import numpy as np
import pytest
import torch

import fastssl
from fastssl.runtime.cuda_graph import WARMUP_CALLS, CudaGraphRunner
from support.helpers import make_train_command, read_csv_rows, read_metrics, run_command

pytestmark = pytest.mark.cuda
GPU = "cuda"
RUNS = {
    "the plain command": {"backbone": "resnet18", "branches": 3, "geo": "affine"},
    "the cpu recipe": {"recipe": "cpu"},
    "cutmix and no turns": {"mix": "cutmix", "turn_weight": 0},
    "no target": {"branches": 0, "mix": "none"},
    "views with no up": {"domain": "overhead", "loader": "stream"},
    "dino": {"method": "dino", "prototypes": 24},
    "vicreg": {"method": "vicreg"},
    "lejepa": {"method": "lejepa"},
    "a vit": {"backbone": "test_vit", "size": 64},
    "checkpointing": {"grad_checkpointing": True},
}


def assert_trains_as_on_the_cpu(options):
    """The first loss in fp32 is the CPU's. A run in the default precision, with its graph, reaches its report."""
    torch.backends.cudnn.allow_tf32 = False
    first = [
        read_metrics(fastssl.train(**options | {"device": device, "max_steps": 1}))[0]["loss"]
        for device in (GPU, "cpu")
    ]
    assert first[0] == pytest.approx(first[1], rel=2e-3)
    run = fastssl.train(**options | {"device": GPU, "precision": "auto", "max_steps": 40, "log_every": 1})
    assert np.isfinite([row["loss"] for row in read_metrics(run)]).all() and (run / "report.html").exists()


@pytest.mark.parametrize("name", RUNS)
def test_each_kind_of_run(tiny, name):
    assert_trains_as_on_the_cpu(tiny | RUNS[name])


@pytest.mark.parametrize("bands", [1, 2, 4, 13])
def test_each_number_of_bands(tiny, bands):
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(40, 16, 16, bands), dtype=np.uint8))
    assert_trains_as_on_the_cpu(tiny | {"data": "images.npy", "axes": "NHWC", "geo": "affine"})


def test_teachers_and_adapting(tiny, tiny_without_projector, local_models, finished_run):
    assert_trains_as_on_the_cpu(tiny_without_projector | {"teacher": list(local_models.values())})
    assert_trains_as_on_the_cpu(tiny | {"init": str(finished_run)})


@pytest.mark.parametrize("backbone", ["convnet", "test_vit"])
@pytest.mark.parametrize("loss_suffix", ["dense_loss", "correspondence_loss"])
def test_dense_losses_in_a_cuda_graph_match_eager_steps(tiny_without_projector, local_models, backbone, loss_suffix):
    """A replay that read stale teacher grids or view matrices would give other losses."""
    options = tiny_without_projector | {"backbone": backbone, "size": 64, "geo": "affine", "device": GPU}
    options |= {"teacher": local_models["test_vit"]} if loss_suffix == "dense_loss" else {"branches": 3}
    options |= {"optimiser": "sgd", "lr": 1e-4, "log_every": 1}
    eager, replayed = (read_metrics(fastssl.train(**options, cuda_graph=mode)) for mode in ("off", "on"))
    (name,) = (name for name in eager[0] if name.endswith(loss_suffix))
    expected, actual = ([row[name] for row in rows if name in row] for rows in (eager, replayed))
    assert len(set(expected)) > WARMUP_CALLS + 1
    assert actual == pytest.approx(expected, rel=1e-3)


def test_minutes(tiny):
    run = fastssl.train(**tiny | {"device": GPU, "max_steps": None, "minutes": 0.3})
    assert read_metrics(run)[-1]["step"] > 12


def test_embed_similar_and_eval_match_the_cpu(finished_run, tiny_data):
    for device in (GPU, "cpu"):
        fastssl.embed(finished_run, tiny_data, f"{device}.npz", device=device, overwrite=True)
        fastssl.similar(finished_run, tiny_data, f"{device}.csv", count=1, device=device, overwrite=True)
    np.testing.assert_allclose(np.load(f"{GPU}.npz")["embeddings"], np.load("cpu.npz")["embeddings"], atol=1e-3)
    actual, expected = ([float(row["similarity"]) for row in read_csv_rows(f"{device}.csv")] for device in (GPU, "cpu"))
    assert actual == pytest.approx(expected, abs=1e-3)
    actual, expected = (fastssl.eval(finished_run, device=device, precision="fp32", shots=2) for device in (GPU, "cpu"))
    assert all(abs(actual[name] - expected[name]) < 5 for name in ("knn", "linear", "few_shot"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("extra", [{}, {"experimental": ["overlap"]}], ids=str)
def test_two_gpus_train_as_one(tiny, extra):
    options = tiny | {"device": GPU, "geo": "affine", "optimiser": "sgd", "lr": 1e-4, "log_every": 1}
    run_command(make_train_command(**options | extra, devices=2, out="two"), check=True)
    two, one = (read_metrics(fastssl.train(**options, out=out)) for out in ("two", "one"))
    assert [row["loss"] for row in two] == pytest.approx([row["loss"] for row in one], rel=1e-2)


def test_a_failed_capture_falls_back_to_eager_calls(capsys):
    counter, stream = torch.zeros((), device=GPU), torch.cuda.current_stream()
    runner = CudaGraphRunner(lambda: counter.add_(torch.rand((), device=GPU).mul_(0).add_(1)).item())
    assert [runner() for _ in range(WARMUP_CALLS + 3)] == list(range(1, WARMUP_CALLS + 4))
    assert torch.cuda.current_stream() == stream and "runs without one" in " ".join(capsys.readouterr().err.split())
