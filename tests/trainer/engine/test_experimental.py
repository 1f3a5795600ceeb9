"""The optimisations that are off by default. Those that keep the mathematics must match the default step."""

import copy
from collections import Counter
from functools import partial

import pytest
import timm
import torch
from torch import nn

import fastssl
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.fusion.registry import apply_fusions
from fastssl.models.multi_view import MultiViewWrapper
from fastssl.objectives.base import GLOBAL
from fastssl.runtime import torch_internals
from support.helpers import assert_same_weights, fail_at_step, run_steps

ALL = ["statistics", "pointwise", "stem", "pooling", "muon", "copies"]
VIT = {"backbone": "test_vit", "size": 48}


def count_operators(call):
    """Return the result of `call`, and how often each operator ran."""
    counts = Counter()
    with torch_internals.OperatorTraceMode(lambda operator, _: counts.update([operator.overloadpacket.__name__])):
        return call(), counts


def build_small_resnet(device):
    """A stock stem and four bottlenecks."""
    block = timm.models.resnet.Bottleneck
    network = timm.models.ResNet(block, (1, 1, 1, 1), 0, channels=(8, 8, 8, 8), base_width=64, zero_init_last=False)
    return network.to(device, memory_format=torch.channels_last)


def compute_relative_error(actual, expected):
    actual, expected = (torch.cat([tensor.double().flatten() for tensor in tensors]) for tensors in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.slow
def test_a_resnet_with_every_fused_layer_is_as_near_to_float64_as_one_without(triton_device):
    start = build_small_resnet(triton_device)
    start.layer3 = start.layer4 = nn.Identity()
    views = torch.randn(2, 3, 12, 12, 3, device=triton_device).movedim(-1, 2)
    direction = torch.randn(2, 3, 32, device=triton_device)

    def collect_results(network, outputs):
        return (
            [outputs],
            torch.autograd.grad((outputs * direction).sum(), list(network.parameters())),
            list(network.buffers()),
        )

    exact = copy.deepcopy(start).double()
    expected = collect_results(exact, torch.stack([exact(view.double()) for view in views]))
    errors = []
    for fusions in (["norm"], ["norm", *ALL]):
        network = copy.deepcopy(start)
        fast = MultiViewWrapper(network, ExecutionConfig(triton_device, torch.float16, False, fusions))
        outputs, counts = count_operators(partial(fast, views))
        errors.append(
            [compute_relative_error(*pair) for pair in zip(collect_results(network, outputs), expected, strict=True)]
        )
    assert [
        counts[name]
        for name in ("conv1x1_with_stats", "apply_batch_norm_relu_pool", "compute_and_track_batch_stats", "lerp_")
    ] == [5, 1, 9, 0]
    assert all(fused < 3 * plain < 0.3 for plain, fused in zip(*errors, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"branches": 3, "pairing": "rotate", "geo": "affine", "freeze": ["0"]},
        {"method": "simclr"},
        VIT | {"grad_checkpointing": True},
    ],
    ids=str,
)
def test_weight_cache_matches_autocast_with_fewer_casts(make_trainer, device, options):
    with torch.backends.cudnn.flags(enabled=False), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        plain, cached, restored = (
            make_trainer(device, precision="bf16", cuda_graph="off", experimental=experimental, **options)
            for experimental in ([], ["copies"], ["copies"])
        )
        losses, casts = count_operators(lambda: run_steps(plain, 0, 3))
        same_losses, fewer_casts = count_operators(lambda: run_steps(cached, 0, 3))
        assert same_losses == losses and fewer_casts["_to_copy"] <= casts["_to_copy"] - 30
        restored.step_runner.load_state_dict(copy.deepcopy(plain.step_runner.state_dict()))
        assert run_steps(restored, 3, 5) == run_steps(plain, 3, 5)


def test_a_cpu_skips_triton_only_fusions(make_trainer, capsys):
    assert run_steps(make_trainer(experimental=ALL), 0, 2) == run_steps(make_trainer(), 0, 2)
    assert "no --experimental copies muon pointwise statistics stem" in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", ["off", "on"])
@pytest.mark.parametrize(
    "options", [{"experimental": ALL}, {"fold_targets": True}, VIT | {"patch_drop": 0.5, "fp8_targets": True}], ids=str
)
def test_each_trains_inside_a_cuda_graph(make_trainer, options, compiled):
    common = {"recipe": "default", "backbone": "resnet26", "stem": "stock", "size": 64, "precision": "bf16"}
    replayed, plain = (
        make_trainer("cuda", **common | options | mode) for mode in ({"compile": compiled}, {"cuda_graph": "off"})
    )
    assert run_steps(replayed, 0, 12) == pytest.approx(run_steps(plain, 0, 12), rel=0.25)
    assert replayed.step_runner.uses_cuda_graph


@pytest.mark.parametrize("name", ["resnet", "regnetx_002"])
def test_a_folded_network_is_the_network_in_eval_mode(device, name):
    network = build_small_resnet(device) if name == "resnet" else timm.create_model(name, num_classes=0).to(device)
    views = torch.randn(2, 4, 32, 32, 3, device=device).movedim(-1, 2)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        for _ in range(20):
            network(views[0])
        outputs, counts = count_operators(
            lambda: MultiViewWrapper(network, ExecutionConfig(device, fusions=["norm", "folding"]))(views)
        )
        assert compute_relative_error([outputs], [network.eval()(views.flatten(0, 1))]) < 1e-3
    assert not counts["compute_batch_stats"]


def test_folded_targets_average_the_running_statistics_and_use_them(make_trainer):
    trainer = make_trainer(fold_targets=True, decays=[0.75], backbone="test_resnet", size=32)
    teachers = trainer.objective.teachers["moving"]
    run_steps(trainer, 0, 1)
    state = {name.removeprefix("backbone.network."): tensor for name, tensor in teachers.state_dict()[0].items()}
    torch.testing.assert_close(state["bn1.running_var"], 0.75 + 0.25 * trainer.backbone.bn1.running_var)
    target = copy.deepcopy(trainer.backbone).eval()
    target.load_state_dict(state, strict=False)
    features = []
    teachers.network.backbone.register_forward_hook(lambda _, inputs, output: features.append(output))
    views = torch.randn(2, 4, 3, 32, 32)
    teachers.get_forward_tasks({GLOBAL: views})[0]()
    torch.testing.assert_close(features[0].flatten(0, 1), target(views.flatten(0, 1)), atol=1e-4, rtol=1e-4)


def test_fp8_features_are_near_the_exact_ones(device):
    network = timm.create_model("test_vit", num_classes=0, img_size=48).to(device)
    images = torch.randn(4, 3, 48, 48, device=device)
    with torch.no_grad():
        exact = network(images)
        apply_fusions(network, ["fp8"])
        with torch.autocast(device.type, torch.bfloat16):
            outputs, counts = count_operators(lambda: network(images))
    assert counts["_scaled_mm"] == 4 * len(network.blocks)
    assert compute_relative_error([outputs], [exact]) < 0.1


def test_only_the_student_drops_patches_and_only_targets_use_fp8(make_trainer):
    trainer = make_trainer(patch_drop=0.5, fp8_targets=True, precision="bf16", **VIT)
    tokens = []
    trainer.backbone.norm.register_forward_hook(lambda _, inputs, output: tokens.append(output.shape[1]))
    _, counts = count_operators(lambda: run_steps(trainer, 0, 1))
    trainer.backbone(torch.zeros(1, 3, 48, 48))
    assert tokens == [1 + 4, 1 + 9, 1 + 9]
    assert counts["_scaled_mm"] == 4 * len(trainer.backbone.blocks)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"fold_targets": True}, VIT | {"patch_drop": 0.5}], ids=str)
def test_options_that_change_the_mathematics_resume_exactly(tiny_without_rotation, options):
    options = tiny_without_rotation | options | {"max_steps": 4, "checkpoint_every": 2}
    with fail_at_step(3):
        fastssl.train(**options, out="interrupted")
    assert_same_weights(fastssl.train(out="interrupted"), fastssl.train(**options, out="whole"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (VIT | {"fold_targets": True}, "no convolution with a batch norm"),
        ({"fp8_targets": True, "precision": "bf16"}, "no linear layer"),
        (VIT | {"fp8_targets": True}, "needs bf16"),
        ({"patch_drop": 0.5}, "plain ViTs"),
        (
            {"method": "simclr", "fold_targets": True},
            "--fold-targets does nothing because SimCLR has no target networks",
        ),
        ({"grad_checkpointing": True, "cuda_graph": "on"}, "is incompatible with"),
    ],
)
def test_an_inapplicable_option_is_rejected(make_trainer, options, message):
    with pytest.raises(fastssl.UsageError, match=message):
        make_trainer(**options)
