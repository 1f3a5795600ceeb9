import json
import math
import tomllib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fastssl
from fastssl import UsageError
from fastssl.inference.extractor import FeatureExtractor
from fastssl.runs.run_directory import RunDirectory
from support.helpers import fail_at_step, load_run_weights, read_metrics, run_steps


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Faint stripes on greys. Untrained features mostly show the grey, which the views change."""
    rng, count = np.random.default_rng(0), 400
    labels, (y, x) = np.arange(count) % 4, np.mgrid[:16, :16]
    across, down = (np.sin(1.2 * axis + rng.uniform(0, 7, (count, 1, 1))) for axis in (x, y))
    patterns = np.stack([across, down, 2 * across * down, 0 * down])[labels, np.arange(count)]
    images = rng.uniform(70, 180, (count, 1, 1)) + 10 * patterns + rng.normal(0, 6, patterns.shape)
    path = tmp_path_factory.mktemp("stripes") / "stripes.npz"
    np.savez(path, images=images.astype(np.uint8), labels=labels)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        {"method": "byol", "geo": "affine", "tau": 0.8},
        {"method": "simclr", "geo": "homography", "simclr_views": 2},
        {"method": "vicreg", "geo": "affine"},
    ],
    ids=lambda options: options["method"],
)
def test_training_improves_on_the_initial_weights(stripes, device, method, large_knn):
    """DINO needs a longer run than a test can give it, so only its loss is checked, below."""
    views = {"scales": [1], "min_area": 0.7, "jitter": [0.8, 0.8, 0, 0], "solarise": 0}
    options = {"hidden": 64, "batch_size": 32, "max_steps": 100, "lr": 0.02, "validation": 160} | views | method
    run = fastssl.train("cpu", data=stripes, backbone="convnet", device=device.type, **options)
    scores = fastssl.eval(run, device=device.type)
    assert scores["knn"] > scores["start_knn"] + 15, scores


@pytest.mark.slow
@pytest.mark.parametrize("geo", ["none", "affine", "homography"])
@pytest.mark.parametrize("method", ["byol", "simclr", "dino", "vicreg"])
def test_every_method_and_geometry_ends_with_a_lower_loss_than_at_lr_0(make_trainer, device, method, geo):
    options = {"method": method, "geo": geo, "precision": "auto", "max_steps": 30, "batch_size": 16, "min_area": 0.5}
    options |= {"optimiser": "muon", "jitter": [0.2, 0.2, 0.2, 0]} | ({"local_crops": 1} if method == "dino" else {})
    trained, untrained = (np.mean(run_steps(make_trainer(device, **options, lr=lr), 0, 30)[-8:]) for lr in (0.02, 0))
    assert trained < 0.95 * untrained


def test_run_directory_contents(finished_run):
    expected = {"config.toml", "metrics.jsonl", "checkpoint.pt", "backbone.safetensors", "report.html"}
    assert expected <= {path.name for path in finished_run.iterdir()}
    rows = read_metrics(finished_run)
    assert [row["step"] for row in rows] == list(range(1, 13))
    assert all(row["images_per_s"] > 0 and 0 <= row["data_wait"] < 1 and row["geo_loss"] > 0 for row in rows)
    assert tomllib.loads((finished_run / "config.toml").read_text())["decays"] == [0.93, 0.93, 0.93]
    checkpoint = torch.load(finished_run / "checkpoint.pt", weights_only=True)
    assert (checkpoint["format_version"], checkpoint["step"], len(checkpoint["teachers"]["moving"])) == (3, 12, 1)
    torch.testing.assert_close(fastssl.load_backbone(finished_run).state_dict(), load_run_weights(finished_run))


@pytest.mark.slow
def test_a_runs_config_repeats_it_whatever_the_loader_and_monitoring(finished_run):
    repeated_run = fastssl.train(recipe=finished_run / "config.toml", loader="stream", eval_every=1, tensorboard=True)
    torch.testing.assert_close(load_run_weights(repeated_run), load_run_weights(finished_run), atol=0, rtol=0)
    assert [row["step"] for row in read_metrics(repeated_run) if "linear" in row and "knn" in row] == [8]
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = EventAccumulator(str(repeated_run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([row["loss"] for row in read_metrics(repeated_run)])


@pytest.mark.slow
def test_an_interrupted_run_resumes(tiny, device):
    options = tiny | {
        "device": device.type,
        "branches": 3,
        "geo": "affine",
        "checkpoint_every": 5,
        "log_every": 1,
        "scales": [0.5, 1],
    }
    with torch.backends.cudnn.flags(enabled=False):
        uninterrupted = fastssl.train(**options)
        with fail_at_step(8):
            fastssl.train(**options, out="interrupted")
        saved = torch.load("interrupted/checkpoint.pt", "cpu", weights_only=True)
        torch.testing.assert_close(fastssl.load_backbone("interrupted").state_dict(), saved["backbone"])
        resumed = fastssl.train(**options, out="interrupted")
    assert [row["loss"] for row in read_metrics(resumed)] == [row["loss"] for row in read_metrics(uninterrupted)]
    torch.testing.assert_close(
        load_run_weights(resumed), load_run_weights(uninterrupted), atol=0 if device.type == "cpu" else 1e-5, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("images", "steps"), [(9, 1), (5, 1), (2, 1)])
def test_one_epoch_with_few_images(tiny, images, steps):
    np.savez("few.npz", images=np.random.default_rng(0).integers(0, 256, (images, 9, 9, 3), dtype=np.uint8))
    run = fastssl.train(**tiny | {"data": "few.npz", "max_steps": None, "epochs": 1, "geo": "affine"})
    assert [row["step"] for row in read_metrics(run)] == [steps] and math.isfinite(read_metrics(run)[0]["loss"])
    with pytest.raises(UsageError, match="no labels"):
        fastssl.eval(run)


def test_a_non_finite_loss_never_reaches_a_checkpoint(tiny, tmp_path):
    with pytest.raises(UsageError, match="not finite"):
        fastssl.train(**tiny, optimiser="sgd", lr=1e30, checkpoint_every=1, log_every=100, out="run")
    saved = torch.load(tmp_path / "run" / "checkpoint.pt", weights_only=True)
    assert all(tensor.isfinite().all() for tensor in saved["objective"].values())
    assert not (tmp_path / "run" / "backbone.safetensors").exists()


def test_a_forced_collapse_is_reported_without_labels(tiny_without_rotation, finished_run, capsys):
    dead = {name: 0 * tensor if tensor.ndim == 4 else tensor for name, tensor in load_run_weights(finished_run).items()}
    torch.save(dead, "dead.pt")
    np.save("plain.npy", np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), dtype=np.uint8))
    fastssl.train(**tiny_without_rotation | {"data": "plain.npy"})
    assert "collapsed" not in capsys.readouterr().err
    fastssl.train(**tiny_without_rotation | {"data": "plain.npy"}, init="dead.pt", lr=0)
    assert "collapsed" in capsys.readouterr().err


def test_a_run_of_over_a_day_logs_its_duration_at_the_start(tiny, capsys):
    with fail_at_step(3):
        fastssl.train(**tiny | {"max_steps": 10**9, "scales": [1]})
    assert "--recipe cpu" in capsys.readouterr().err


def test_init_starts_from_a_run(tiny, finished_run):
    np.save("dark.npy", np.random.default_rng(0).integers(0, 50, (9, 8, 8, 3), dtype=np.uint8))
    run = fastssl.train(**tiny | {"data": "dark.npy"}, init=finished_run)
    assert RunDirectory(run).load_spec().mean == RunDirectory(finished_run).load_spec().mean
    torch.testing.assert_close(load_file(run / "start.safetensors"), load_run_weights(finished_run))
    with pytest.raises(UsageError, match="does not fit resnet18"):
        fastssl.train(**tiny | {"backbone": "resnet18"}, init=finished_run)


def test_validation_images_neither_train_nor_come_from_the_test_split(make_trainer):
    trainer = make_trainer(validation=19)
    assert trainer.splits.evaluation.split == "train" and trainer.splits.evaluation.indices.tolist() == list(
        range(48, 67)
    )
    assert np.concatenate(list(trainer.sampler.iter_epochs(0, 100))).max() == 47


def test_features_do_not_depend_on_the_batch_size(make_trainer, device):
    trainer = make_trainer(device)
    extractor = trainer.make_extractor()
    batched_features, extractor.batch_size = extractor(trainer.splits.evaluation), 1
    torch.testing.assert_close(extractor(trainer.splits.evaluation), batched_features, atol=1e-5, rtol=1e-4)
    assert trainer.backbone.training


def test_initial_weights_are_scored_with_estimated_statistics(finished_run, monkeypatch):
    call, variances = FeatureExtractor.__call__, []

    def record_variances(self, *arguments, **options):
        variances.extend(tensor for name, tensor in self.backbone.state_dict().items() if name.endswith("running_var"))
        return call(self, *arguments, **options)

    monkeypatch.setattr(FeatureExtractor, "__call__", record_variances)
    fastssl.eval(finished_run)
    assert len(variances) == 4 * 4 and all((variance != 1).any() for variance in variances)
    assert json.loads(RunDirectory(finished_run).spec_path.read_text())["format_version"] == 3
