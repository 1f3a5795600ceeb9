import math
from pathlib import Path

import numpy as np
import pytest
import torch

from fastssl.engine.multi_view import InputSpec, MultiViewTransform
from fastssl.engine.step import TrainStep
from fastssl.engine.step_inputs import StepInputs
from fastssl.models.convnets import build_convnet
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.objectives.distillation import FrozenTeacher
from fastssl.objectives.objective import Objective
from support.helpers import run_steps

OPTIMIZERS = [
    {"optimiser": "lars"},
    {"optimiser": "sgd", "lr": 0.03},
    {"optimiser": "adam", "lr": 1e-3},
    {"optimiser": "adamw", "lr": 1e-3, "weight_decay": 0.05, "layer_decay": 0.8, "max_grad_norm": 1},
    {"optimiser": "muon", "lr": 0.02},
]
DINO = {"method": "dino", "branches": 2, "geo": "affine", "local_crops": 2, "prototypes": 24}


def flatten_parameters(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.objective.parameters()])


@pytest.mark.parametrize(
    "options",
    [
        {"branches": 3, "pairing": "rotate", "geo": "affine"},
        {"mix": "cutmix", "turn_weight": 1},
        {"method": "simclr"},
        DINO,
        {"method": "vicreg"},
        {"method": "lejepa", "local_crops": 2},
        {"teacher": "teacher", "mix": "cutmix", "geo": "homography"},
    ],
    ids=str,
)
def test_loss_and_gradients_never_synchronize(make_trainer, finished_run, options):
    """The meta device has no values, so `.item()`, a mask or a CPU tensor would raise."""
    Path("teacher").symlink_to(finished_run)
    trainer, meta = make_trainer(**options), torch.device("meta")
    config, backbone = trainer.config, build_convnet().to(meta)
    teachers = [FrozenTeacher(cache, np.arange(8), 8, meta) for cache in trainer.teacher_features]
    objective = Objective(config, backbone, 512, ExecutionConfig(meta), frozen_teachers=teachers, feature_map_dim=512)
    views = MultiViewTransform(config.views, objective.view_groups, InputSpec([0.5] * 3, [0.5] * 3, meta))
    batch = next(trainer.iter_batches(0, 1))
    views.sample_params(0, 0, batch.descriptors, 16)
    inputs = StepInputs(objective.required_inputs, trainer.splits.train, 8, meta)
    step = TrainStep(objective, views, None, trainer.schedule, seed=0, inputs=inputs)
    objective(step.forward(*views.render(batch.pixels.to(meta))))["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in objective.parameters())


@pytest.mark.parametrize("options", OPTIMIZERS, ids=str)
def test_lr_0_freezes_the_weights_at_any_step(make_trainer, device, options):
    trainer = make_trainer(device, **options)
    start = flatten_parameters(trainer)
    run_steps(trainer, 0, 5)
    moved, trainer.schedule.peak_lr = flatten_parameters(trainer), 0
    assert all(map(math.isfinite, run_steps(trainer, 5, 7)))
    assert (moved - start).abs().max() > 1e-3
    torch.testing.assert_close(flatten_parameters(trainer), moved, atol=1e-7, rtol=0)


def test_each_target_follows_its_own_cosine_of_decays(make_trainer, device):
    trainer = make_trainer(device, branches=3)
    ema = trainer.objective.teachers["moving"].ema
    expected = ema.averages.double()
    for step in range(12):
        run_steps(trainer, step, step + 1)
        for k, start in enumerate((0.98, 0.99, 0.995)):
            tau = 1 - (1 - start) * (math.cos(math.pi * step / 12) + 1) / 2
            expected[k] = tau * expected[k] + (1 - tau) * ema.online
    torch.testing.assert_close(ema.averages.double(), expected, atol=1e-6, rtol=0)
    assert (ema.averages[0] - ema.averages[2]).abs().max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("options", [*OPTIMIZERS, DINO], ids=str)
def test_a_loaded_state_continues_identically(make_trainer, device, options, tmp_path):
    with torch.backends.cudnn.flags(enabled=False):
        original, restored = (make_trainer(device, **{"branches": 2, "geo": "affine"} | options) for _ in range(2))
        run_steps(original, 0, 5)
        torch.save(original.step_runner.state_dict(), tmp_path / "state.pt")
        restored.step_runner.load_state_dict(torch.load(tmp_path / "state.pt", "cpu", weights_only=True))
        assert run_steps(restored, 5, 10) == run_steps(original, 5, 10)
    assert torch.equal(flatten_parameters(restored), flatten_parameters(original))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [
        {"branches": 3, "geo": "affine"},
        {"branches": 3, "pairing": "rotate", "geo": "homography", "loader": "stream"},
        {"method": "simclr", "geo": "affine", "optimiser": "adam", "lr": 1e-3},
        {"optimiser": "muon", "lr": 0.02, "loss": "contrastive", "scales": [0.5, 1], "precision": "bf16"},
        {"precision": "fp16"},
        DINO,
        {"method": "vicreg", "geo": "affine"},
    ],
    ids=str,
)
def test_graph_replays_see_new_views_rates_and_decays(make_trainer, options):
    """Without cuDNN every kernel repeats exactly, so replays must equal plain steps bit for bit."""
    with torch.backends.cudnn.flags(enabled=False):
        plain, replayed = (make_trainer("cuda", cuda_graph=mode, **options) for mode in ("off", "on"))
        losses = run_steps(replayed, 0, 12)
        assert losses == run_steps(plain, 0, 12) and len(set(losses)) == 12
    assert replayed.step_runner.step_function.call_count > 3
    assert torch.equal(flatten_parameters(replayed), flatten_parameters(plain))
    torch.testing.assert_close(
        replayed.step_runner.state_dict()["teachers"], plain.step_runner.state_dict()["teachers"], atol=0, rtol=0
    )


@pytest.mark.cuda
@pytest.mark.parametrize("cuda_graph", ["on", "off"])
def test_a_warm_step_never_waits_for_the_gpu(make_trainer, cuda_graph):
    trainer = make_trainer("cuda", branches=3, pairing="rotate", geo="affine", cuda_graph=cuda_graph)
    run_steps(trainer, 0, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = trainer.iter_batches(4, 12)
        losses = [trainer.train_step(step_index, batches).losses["loss"].clone() for step_index in range(4, 12)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize(
    "backbone",
    ["test_vit", *(pytest.param(name, marks=pytest.mark.slow) for name in ("convnet", "test_nfnet", "test_convnext"))],
)
@pytest.mark.parametrize("options", OPTIMIZERS, ids=lambda options: options["optimiser"])
def test_every_optimiser_moves_every_trainable_tensor(make_trainer, options, backbone):
    """NFNets start their blocks at a gain of zero. There is no decay, so only gradients move anything."""
    trainer = make_trainer(backbone=backbone, size=64, geo="affine", **options | {"weight_decay": 0})
    with torch.no_grad():
        for name, parameter in trainer.backbone.named_parameters():
            if name.endswith("gamma"):  # from 1e-6, SGD's first steps in the block are below float32's resolution
                parameter.fill_(0.1)
    start = {name: parameter.clone() for name, parameter in trainer.objective.named_parameters()}
    run_steps(trainer, 0, 8 if backbone == "test_nfnet" else 4)  # its first gradients are below float32's resolution
    assert [
        name for name, tensor_after in trainer.objective.named_parameters() if torch.equal(tensor_after, start[name])
    ] == []


@pytest.mark.parametrize("options", OPTIMIZERS, ids=lambda options: options["optimiser"])
def test_frozen_layers_stay_as_they_are_with_their_statistics(make_trainer, options):
    trainer = make_trainer(freeze=["0", "2.0.weight"], scales=[0.5, 1], **options)
    start = {name: tensor.clone() for name, tensor in trainer.backbone.state_dict().items()}
    run_steps(trainer, 0, 3)
    unchanged_names = {
        name
        for name, tensor_after in trainer.make_extractor().backbone.state_dict().items()
        if torch.equal(tensor_after, start[name])
    }
    assert unchanged_names == {"2.0.weight", *(name for name in start if name.startswith("0."))}


def test_timing_a_step_changes_nothing_in_it(make_trainer):
    timed, plain = (make_trainer(branches=2, geo="affine") for _ in range(2))
    stage_timer = timed.step_runner.start_timing()
    assert run_steps(timed, 0, 3) == run_steps(plain, 0, 3)
    assert {len(times) for times in stage_timer.seconds.values()} == {3} and min(
        stage_timer.compute_medians().values()
    ) > 0
