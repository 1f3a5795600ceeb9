import copy

import pytest
import timm
import torch
from timm.optim import Lars as TimmLars
from timm.optim import param_groups_layer_decay
from torch import nn

from fastssl.config.schema import OptimizerConfig
from fastssl.models.convnets import build_convnet
from fastssl.optim.muon import orthogonalize_matrices
from fastssl.optim.optimizer import LossScaler, Optimizer
from fastssl.optim.parameter_groups import ParameterGroup, build_parameter_groups


def make_parameters():
    torch.manual_seed(0)
    return [
        nn.Parameter(tensor)
        for tensor in (torch.randn(4, 3, 2, 2), 100 * torch.randn(5, 7), torch.zeros(3, 3), torch.randn(6))
    ]


def make_optimizer(tensors, lr, fused=False, **options):
    groups = [ParameterGroup("all", dict(enumerate(tensors)))]
    optimizer = Optimizer(OptimizerConfig(**options), groups, torch.float32, fused)
    optimizer.lr.fill_(lr)
    return optimizer


def assign_equal_gradients(actual, expected):
    for parameter, reference in zip(actual, expected, strict=True):
        parameter.grad = torch.randn_like(parameter)
        reference.grad = parameter.grad.clone()


@pytest.mark.parametrize("clip", [False, True])
def test_lars_matches_timm_and_does_not_scale_vectors(clip):
    actual, expected = make_parameters(), make_parameters()
    groups = [{"params": expected[:3], "weight_decay": 0.1}, {"params": expected[3:], "weight_decay": 0}]
    optimizers = (
        make_optimizer(actual, 0.1, weight_decay=0.1, clip=clip),
        TimmLars(groups, 0.1, 0.9, trust_coeff=0.02, trust_clip=clip),
    )
    for _ in range(4):
        assign_equal_gradients(actual, expected)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected)


def test_lars_does_not_decay_a_matrix_without_gradient():
    weights = nn.Parameter(torch.ones(2, 2))
    weights.grad = torch.zeros(2, 2)
    make_optimizer([weights], 1, weight_decay=0.5, clip=False).step()
    assert weights.eq(1).all()


def test_muon_rotates_by_lr_in_the_direction_of_torch_muon():
    start = torch.randn(24, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    actual, expected, vector = (
        nn.Parameter(start.clone()),
        nn.Parameter(start.flatten(1)),
        nn.Parameter(torch.ones(1)),
    )
    actual.grad, vector.grad, before = torch.randn_like(actual), torch.ones(1), start.flatten(1).clone()
    expected.grad = actual.grad.flatten(1)
    make_optimizer([actual, vector], 0.01, optimiser="muon").step()
    torch.optim.Muon([expected], weight_decay=0).step()
    moved = actual.flatten(1) - before
    assert torch.cosine_similarity(moved.flatten(), (expected - before).flatten(), 0) > 0.99
    assert (moved.norm() / before.norm()).item() == pytest.approx(0.01, rel=0.01)
    torch.testing.assert_close(actual.norm(), before.norm())
    assert orthogonalize_matrices(torch.zeros(1, 2, 3), torch.float32).eq(0).all()


def test_muon_updates_a_zero_matrix_and_skips_one_without_gradient():
    zeros, unused, used = nn.Parameter(torch.zeros(3, 4)), *(nn.Parameter(torch.randn(3, 4)) for _ in range(2))
    zeros.grad, used.grad, before = torch.ones(3, 4), torch.ones(3, 4), unused.clone()
    make_optimizer([zeros, unused, used], 0.01, optimiser="muon").step()
    assert (zeros < 0).all() and torch.equal(unused, before)


def test_adamw_with_layer_decay_and_clipping_matches_timm_groups():
    actual = timm.create_model("test_vit", num_classes=0)
    actual.cls_token.requires_grad_(False)
    expected = copy.deepcopy(actual)
    options = OptimizerConfig(optimiser="adamw", weight_decay=0.5, layer_decay=0.7, backbone_rate=0.5, max_grad_norm=1)
    optimizer = Optimizer(options, build_parameter_groups(options, actual, actual), torch.float32)
    optimizer.lr.fill_(0.02)
    groups = param_groups_layer_decay(expected, 0.5, expected.no_weight_decay(), layer_decay=0.7)
    reference = torch.optim.AdamW([group | {"lr": 0.01 * group["lr_scale"]} for group in groups])
    trainable = [
        [parameter for parameter in model.parameters() if parameter.requires_grad] for model in (actual, expected)
    ]
    for step in range(3):
        assign_equal_gradients(*trainable)
        for parameter in (*trainable[0], *trainable[1]):
            parameter.grad *= 10**step  # Adam is invariant to clipping gradients of constant norm
        nn.utils.clip_grad_norm_(trainable[1], 1)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_layer_decay_counts_weight_matrices_outside_timm():
    model = nn.Sequential(build_convnet(), nn.Linear(512, 2))
    groups = build_parameter_groups(OptimizerConfig(layer_decay=0.5), model, model[0])
    assert [group.lr_scale for group in groups] == [1 / 8, 1 / 4, 1 / 2, 1, 1]
    assert list(groups[1].parameters) == ["0.1.0.weight", "0.1.2.weight", "0.1.2.bias"] and groups[-1].name == "heads"


@pytest.mark.slow
def test_fused_muon_matches_unfused_updates_and_state(triton_device):
    shapes = [(40, 70), (50, 40), (40, 40), (40, 200), (6, 3, 3, 3), (33, 4, 1, 1), (1, 5)]
    start = [torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1) for shape in shapes]
    actual, expected = ([nn.Parameter(tensor.to(triton_device, copy=True)) for tensor in start] for _ in range(2))
    fused, unfused = (
        make_optimizer(tensors, 0.05, tensors is actual, optimiser="muon") for tensors in (actual, expected)
    )
    for step in range(3):
        assign_equal_gradients(actual, expected)
        actual[step].grad = expected[step].grad = None
        unfused.step()
        fused.step()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(fused.state_dict(), unfused.state_dict())
    assert (len(fused._muon.update_tasks), len(unfused._muon.update_tasks)) == (4, 6)
    moved = [tensor.clone() for tensor in actual]
    fused.lr.zero_()
    fused.step()
    assert all(map(torch.equal, actual, moved))


def test_an_overflow_skips_the_step_and_halves_the_scale():
    scaler, lr = LossScaler(torch.device("cpu")), torch.tensor(1.0)
    scaler.unscale_gradients(grads := [torch.tensor([4096.0])], lr)
    assert (grads[0].item(), lr.item()) == (1, 1) and scaler.scale > 4096
    scaler.unscale_gradients(grads := [torch.ones(1), torch.tensor([torch.inf])], lr)
    assert (torch.cat(grads).tolist(), lr.item()) == ([0, 0], 0) and scaler.scale < 2100
