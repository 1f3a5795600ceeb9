import os
import shutil

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import fastssl
from fastssl.reports import dense_plots, plots
from fastssl_pipelines.utils.hub_timeout import limit_hub_timeout
from support.object_storage import connect_s3, run_s3_server

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
limit_hub_timeout()  # some tests download through timm or transformers before they call fastssl
THREADS = torch.get_num_threads()
CUDA = torch.cuda.is_available()
if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not CUDA:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def same_threads():
    """FFCV changes torch's number of threads, on which the bits of later runs depend."""
    torch.set_num_threads(THREADS)
    yield
    torch.set_num_threads(THREADS)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    torch.backends.cudnn.allow_tf32 = False
    return torch.device(request.param)


TRITON = pytest.param("triton", marks=[pytest.mark.cuda] if CUDA else [])


def _select_triton_device(monkeypatch):
    """Without a GPU the Triton kernels run in Triton's interpreter."""
    if not CUDA:
        from fastssl.runtime import hardware
        from fastssl_kernels import gpu

        monkeypatch.setattr(hardware, "supports_triton", lambda device: True)
        monkeypatch.setattr("fastssl_kernels.ops.dispatch.get_backend", lambda tensor: gpu)
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda" if CUDA else "cpu")


@pytest.fixture(params=[TRITON])
def triton_device(monkeypatch):
    return _select_triton_device(monkeypatch)


@pytest.fixture(params=["numba", TRITON])
def kernel_device(request, monkeypatch):
    """A device for each back end."""
    return torch.device("cpu") if request.param == "numba" else _select_triton_device(monkeypatch)


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSSL_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def omit_figures(request, monkeypatch):
    """Drawing a report's figures takes half the time of a tiny run, so only tests marked `figures` do."""
    if not request.node.get_closest_marker("figures"):
        for name in ("training_curves", "tsne", "stage_times", "confusion_matrix", "warp_predictions"):
            monkeypatch.setattr(plots, f"plot_{name}", lambda *_: Figure((0.1, 0.1)))
        for name in ("predicted_masks", "class_iou", "pca_images", "matches"):
            monkeypatch.setattr(dense_plots, f"plot_{name}", lambda *_: Figure((0.1, 0.1)))


@pytest.fixture(autouse=True)
def fail_on_compile_errors(monkeypatch):
    """A run falls back to eager execution, which would hide a compiler error from the tests."""
    monkeypatch.setattr("fastssl.engine.execution._log_compile_error", lambda error: pytest.fail(repr(error)))


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """A prepared directory: 67 and 24 images of 16 px, whose three classes differ in colour."""
    directory, rng, arrays = tmp_path_factory.mktemp("tiny"), np.random.default_rng(0), {}
    for split, count in {"train": 67, "test": 24}.items():
        labels = arrays[f"y_{split}"] = np.arange(count) % 3
        tint = 120 * np.eye(3, dtype=np.uint8)[labels][:, None, None]
        arrays[f"x_{split}"] = rng.integers(0, 128, (count, 16, 16, 3), dtype=np.uint8) + tint
    np.savez(directory / "tiny.npz", **arrays)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTSSL_HOME", str(directory / "home"))
        return fastssl.prepare(directory / "tiny.npz", out=directory / "prepared").directory


@pytest.fixture(scope="session")
def tiny(tiny_data):
    """Options for a run that takes about a second."""
    sizes = {"hidden": 32, "projection": 16, "batch_size": 8, "max_steps": 12}
    return {"data": str(tiny_data), "backbone": "convnet", "precision": "fp32", "device": "cpu", **sizes}


@pytest.fixture(scope="session")
def tiny_without_projector(tiny):
    """For training from teachers alone, which rejects the projector's options."""
    return {name: value for name, value in tiny.items() if name not in ("hidden", "projection")}


@pytest.fixture(scope="session")
def tiny_without_rotation(tiny):
    """Several times faster to train with the default recipe, whose rotation head is most of Muon's work."""
    return tiny | {"turn_weight": 0}


@pytest.fixture(scope="session")
def finished_run(tiny, tmp_path_factory):
    return fastssl.train(**tiny, branches=3, geo="affine", log_every=1, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def local_models(tmp_path_factory):
    """Small timm models with random weights, saved as the Hub holds them, by their `local-dir:` names."""
    import timm
    from timm.models._hub import save_for_hf

    configs = {
        "test_resnet": {"input_size": (3, 24, 24), "crop_pct": 0.8, "mean": (0.2, 0.4, 0.6), "std": (0.3, 0.2, 0.1)},
        "test_vit": {"input_size": (3, 160, 160), "crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"},
    }
    names = {}
    for name, config in configs.items():
        torch.manual_seed(0)
        directory = tmp_path_factory.mktemp(name)
        save_for_hf(timm.create_model(name, pretrained_cfg_overlay=config), directory, safe_serialization=True)
        names[name] = f"local-dir:{directory}"
    return names


@pytest.fixture
def make_trainer(tiny):
    from fastssl.config.recipes import load_recipe
    from fastssl.training.run_spec import create_trainer
    from fastssl_pipelines.preparation.prepare import open_dataset

    def create(device="cpu", **options):
        recipe = {} if options.keys() & {"init", "teacher"} else {"recipe": "byol"}
        config = load_recipe(**tiny | recipe | options)
        device = torch.empty(0, device=device).device
        return create_trainer(config, open_dataset(config.dataset.data), device)

    return create


@pytest.fixture
def large_knn(monkeypatch):
    """k = 200 on small data, where kNN then needs whole classes to cluster, which random weights do not achieve."""
    from fastssl.evaluation import probes

    monkeypatch.setattr(probes, "choose_neighbor_count", lambda image_count: min(200, image_count))


@pytest.fixture
def needs():
    """Skips a test whose extra or program is missing. In CI, which installs them all, it fails instead."""
    from fastssl_pipelines.loaders import factory as loaders

    def check(name):
        present = (
            shutil.which(name)
            if name in ("chromium", "ffmpeg")
            else name not in loaders.INSTALL_COMMANDS or loaders.is_installed(name)
        )
        if not present:
            (pytest.fail if os.environ.get("FASTSSL_REQUIRE_EXTRAS") else pytest.skip)(f"needs {name}")

    return check


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("FASTSSL_REQUIRE_EXTRAS") else pytest.skip)("needs SeaweedFS's weed on PATH")
    with run_s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """An empty prefix on a real S3 server, behind a proxy that injects latency and faults."""
    with connect_s3(s3_server) as storage:
        yield storage
