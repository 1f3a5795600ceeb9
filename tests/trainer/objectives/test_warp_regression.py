"""The options of the warp-regression ablations. test_objective.py covers their losses."""

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score

import fastssl
from fastssl import UsageError, cli
from fastssl.config.recipes import load_recipe
from fastssl.engine.multi_view import InputSpec, build_group_renderer
from fastssl.objectives.base import GLOBAL, ViewGroup
from fastssl.objectives.warp_regression import compute_log_cosh
from fastssl.reports import plots
from fastssl.runs.run_directory import RunDirectory
from support.helpers import make_flags
from support.images import make_smooth_image
from support.oracles import warp_reference_affine


def render_views(device, **options):
    config = load_recipe(geo="affine", **options).resolve_defaults(12)
    renderer = build_group_renderer(
        config.views, ViewGroup(GLOBAL, 2), InputSpec([0] * 3, [1] * 3, device), config.geometry.warp_config
    )
    params = renderer.sample_params(0, 0, np.array([[index * 16 * 16 * 3, 16, 16] for index in range(3)]))
    pixels = torch.randint(256, (3 * 16 * 16 * 3,), dtype=torch.uint8)
    return renderer.render(pixels.to(device), params).cpu(), params.warp_targets.cpu()


def assert_warped(views, affine_params, warped):
    expected = torch.stack([warp_reference_affine(*pair) for pair in zip(views, affine_params, strict=True)])
    torch.testing.assert_close(warped.double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("component", "columns"), [("rotation", [0]), ("translation", [1, 2]), ("scale", [3]), ("shear", [4, 5])]
)
def test_geo_component_varies_only_its_parameters(component, columns):
    images, (params,) = render_views(torch.device("cpu"), geo_component=component)
    affine_params = torch.tensor([0.0, 0, 0, 1, 0, 0]).repeat(3, 1)
    affine_params[:, columns] = params
    assert_warped(images[0], affine_params, images[2])
    assert torch.equal(params, render_views(torch.device("cpu"))[1][0, :, columns])


def test_each_geo_module_has_an_independent_warp(kernel_device):
    images, params = render_views(kernel_device, geo_modules=2)
    for view in (0, 1):
        assert_warped(images[view], params[view], images[2 + view])
    assert (params[0] != params[1]).all()


@pytest.mark.slow
def test_the_head_learns_translation_and_scale_on_unseen_images():
    np.save("smooth.npy", np.stack([make_smooth_image(seed, (16, 16)) for seed in range(600)]))
    options = {"method": "simclr", "geo": "affine", "geo_weight": 100, "hidden": 32, "scales": [1], "batch_size": 64}
    options |= {"backbone": "convnet", "simclr_views": 2}
    run = RunDirectory(fastssl.train("cpu", data="smooth.npy", validation=128, max_steps=200, device="cpu", **options))
    with np.load(run.report_data_path) as report_data:
        targets, predictions = report_data["warp_true"], report_data["warp_guess"]
    errors = plots.compute_normalized_mse(targets, predictions)
    assert errors == pytest.approx(1 - r2_score(targets, predictions, multioutput="raw_values"), rel=1e-4)
    assert errors[1:4].max() < 0.5


def test_log_cosh_has_exact_values_and_gradients_for_large_errors():
    errors = torch.tensor([0.0, 500.0, -500.0], requires_grad=True)
    (loss := 3 * compute_log_cosh(errors)).backward()
    assert loss.item() == pytest.approx(2 * (500 - np.log(2))) and errors.grad.tolist() == [0, 1, -1]


def test_a_class_filter_reaches_training_and_evaluation(make_trainer):
    trainer = make_trainer(classes=[0, 2], validation=5, batch_size=13)
    reader = trainer.splits.train.reader
    descriptors = np.concatenate([batch.descriptors for batch in trainer.iter_batches(0, 3)])
    indices = descriptors[:, 0] // (16 * 16 * 3)
    assert len(set(indices)) == 39 and set(reader.records["label"][indices]) == {0, 2}
    assert len(trainer.splits.evaluation.indices) == 5 and not set(trainer.splits.evaluation.indices) & set(indices)
    assert sorted(make_trainer(classes=[0, 2]).splits.evaluation.labels) == [0] * 8 + [2] * 8
    with pytest.raises(UsageError, match="no class '7': it has 0, 1, 2"):
        make_trainer(classes=[0, 7])


@pytest.mark.parametrize(
    "options", [{"geo_component": "scale", "geo_modules": 2}, {"geo_target": "invariant"}], ids=str
)
@pytest.mark.slow
def test_an_ablation_runs_to_its_report_and_previews(tiny, options):
    cli.main(["train", *make_flags(**tiny, geo="affine", classes=[1, 2], out="run", **options)])
    run = RunDirectory("run")
    assert run.load_spec().config.dataset.classes == ("1", "2")
    with np.load(run.report_data_path) as report_data:
        assert (
            report_data["warp_guess"].shape == (16, 1) if "geo_modules" in options else "warp_guess" not in report_data
        )
    assert run.read_metrics()[-1]["geo_loss"] > 0 and run.report_path.exists()
    assert fastssl.preview("views.png", **tiny, geo="affine", classes=["1", "2"], **options).exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"geo_loss": "logcosh"}, "--geo-loss does nothing"),
        ({"geo_target": "invariant"}, "--geo-target does nothing"),
        ({"geo": "homography", "geo_component": "shear"}, "--geo-component shear requires"),
        ({"geo": "affine", "geo_target": "invariant", "geo_combine": "concat"}, "no head"),
    ],
)
def test_an_ablation_that_cannot_apply_is_rejected(options, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(**options)
