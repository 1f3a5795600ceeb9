"""`MultiViewWrapper` against the unwrapped network, run on one view at a time in fp32 or float64."""

import copy
import itertools

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

from fastssl.models.convnets import build_convnet
from fastssl.models.fusion import cpu_layers
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.multi_view import MultiViewWrapper
from fastssl.runtime import torch_internals

CPU = torch.device("cpu")


def to_channels_last(views):
    return views.movedim(2, -1).contiguous().movedim(-1, 2)


def poison_freed_memory(network):
    """Leave huge values in freed memory, to expose a kernel that does not write all of its output."""
    return len([torch.full((parameter.numel() * n,), 1e20) for parameter in network.parameters() for n in (1, 2)])


def compute_outputs_and_grads(network, outputs, direction):
    """Return `outputs` and the gradient of each parameter."""
    poison_freed_memory(network)
    grads = torch.autograd.grad((outputs.to(direction.dtype) * direction).sum(), list(network.parameters()))
    return [outputs.detach().double(), *(grad.double() for grad in grads)]


def compute_distance(actual, reference):
    return (torch.cat([(a - b).flatten() for a, b in zip(actual, reference, strict=True)]).norm()).item()


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        pytest.param("resnet26", True, marks=pytest.mark.slow),
        ("regnetx_002", True),
        pytest.param("mobilevit_xxs", False, marks=pytest.mark.slow),
    ],
)
def test_one_batch_of_views_equals_one_pass_per_view(name, fused):
    network, views = timm.create_model(name, num_classes=0), torch.randn(3, 4, 3, 64, 64)
    reference, wrapper = copy.deepcopy(network).double(), MultiViewWrapper(network, ExecutionConfig(CPU))
    unfused_calls = []
    wrapper.network.register_forward_hook(lambda *_: unfused_calls.append(1))
    features = wrapper(views, tracked_view_count=2)
    expected = [reference(view.double()) for view in views[:2]]
    for key, buffer in network.named_buffers():
        torch.testing.assert_close(buffer.double(), reference.get_buffer(key).double(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        features.double(), torch.stack([*expected, reference(views[2].double())]), atol=1e-3, rtol=1e-3
    )
    assert bool(unfused_calls) != fused
    assert wrapper.network.state_dict().keys() == network.state_dict().keys()


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_folding_frozen_norms_preserves_the_gradients(name, monkeypatch):
    monkeypatch.setattr(torch_internals, "has_cpu_amx", lambda: False)
    monkeypatch.setattr(cpu_layers, "MIN_PIXELS", dict.fromkeys(cpu_layers.STRIDES, 1))
    network = timm.create_model(name, num_classes=0).to(memory_format=torch.channels_last).eval()
    norms = [layer for layer in network.modules() if isinstance(layer, torch_internals.BatchNorm)]
    for tensor in (tensor for norm in norms for tensor in (*norm.parameters(), norm.running_mean, norm.running_var)):
        nn.init.uniform_(tensor, 0.5, 1.5)
    views, reference = to_channels_last(torch.randn(1, 4, 3, 32, 32)), copy.deepcopy(network).double()
    outputs = reference(views[0].double())[None]
    direction = torch.randn_like(outputs)
    expected = compute_outputs_and_grads(reference, outputs, direction)
    wrapper = MultiViewWrapper(network, ExecutionConfig(CPU))
    actual = compute_outputs_and_grads(network, wrapper(views), direction)
    assert wrapper.applied_fusions["frozen"] == len(norms)
    assert compute_distance(actual, expected) < 1e-4 * compute_distance(expected, [0] * len(expected))


def test_grad_checkpointing_saves_fewer_activations_with_frozen_norms():
    def count_saved_elements():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            wrapper(to_channels_last(torch.randn(1, 8, 3, 64, 64)))
        return sum(sizes)

    wrapper = MultiViewWrapper(timm.create_model("test_resnet", num_classes=0).eval(), ExecutionConfig(CPU))
    element_count = count_saved_elements()
    wrapper.enable_grad_checkpointing()
    assert count_saved_elements() < 0.8 * element_count


# Each size reduces the feature maps to 1x1, and most networks then apply a strided layer.
FAMILIES = [("convnet", 8), ("convnet", 13), ("test_byobnet", 12), ("test_convnext", 32), ("test_vit", 16)]
LARGE_FAMILIES = [("resnet18", 8), ("resnet18", 24), ("resnet10t", 12), ("regnetx_002", 12), ("nf_regnet_b0", 12)]
LARGE_FAMILIES += [("mobilenetv3_small_050", 12), ("tf_efficientnet_lite0", 12)]
FAMILIES += [pytest.param(*case, marks=pytest.mark.slow) for case in LARGE_FAMILIES]


@pytest.mark.parametrize(("name", "image_size"), FAMILIES)
def test_default_fusions_preserve_the_gradients(name, image_size, monkeypatch):
    """fp32 checks the fused norm, convolution and pooling tightly. The bf16 tolerance is relative to rounding error."""
    monkeypatch.setattr(torch_internals, "has_cpu_amx", lambda: False)
    monkeypatch.setattr(cpu_layers, "MIN_PIXELS", dict.fromkeys(cpu_layers.STRIDES, 1))
    arguments = {"img_size": image_size} if "vit" in name else {}
    network = build_convnet() if name == "convnet" else timm.create_model(name, num_classes=0, **arguments)
    network.to(memory_format=torch.channels_last)
    with torch.no_grad():
        for key, parameter in network.named_parameters():
            if key.endswith(("gain", "gamma", "weight")) and parameter.abs().max() < 1e-3:
                parameter.fill_(0.2)  # zero-initialised blocks would hide their gradients
    views = to_channels_last(torch.randn(2, 16, 3, image_size, image_size))
    unfused = copy.deepcopy(network)
    outputs = torch.stack([unfused(view) for view in views])
    direction = torch.randn_like(outputs)
    expected = compute_outputs_and_grads(unfused, outputs, direction)
    expected_norm = compute_distance(expected, [0] * len(expected))

    # The reference for bf16: fp32 arithmetic, with each layer's weights, output and gradient rounded.
    rounded = copy.deepcopy(network).bfloat16().float()
    for layer in rounded.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear | torch_internals.BatchNorm):
            layer.register_forward_hook(lambda layer, inputs, output: output.bfloat16().float())
    rounding = compute_outputs_and_grads(
        rounded, torch.stack([rounded(view.bfloat16().float()) for view in views]), direction
    )

    for dtype, tolerance in (
        (torch.float32, 0.02 * expected_norm),
        (torch.bfloat16, 2.5 * compute_distance(rounding, expected)),
    ):
        wrapper = MultiViewWrapper(network, ExecutionConfig(CPU, dtype))
        assert compute_distance(compute_outputs_and_grads(network, wrapper(views), direction), expected) < tolerance, (
            dtype
        )


@pytest.mark.parametrize("groups", [1, 3, 24])
def test_bf16_convolutions_have_correct_gradients_on_small_feature_maps(groups):
    for kernel, stride, height, width in itertools.product((1, 3, 7), (1, 2, 4), (1, 2, 3, 5), (1, 4)):
        conv = nn.Conv2d(24, 24, kernel, stride, kernel // 2, groups=groups).to(memory_format=torch.channels_last)
        views = to_channels_last(torch.randn(2, 8, 24, height, width))
        outputs = torch.stack([conv(view).flatten(1) for view in views])
        direction = torch.randn_like(outputs)
        expected = compute_outputs_and_grads(conv, outputs, direction)
        outputs_under_test = compute_outputs_and_grads(
            conv, MultiViewWrapper(conv, ExecutionConfig(CPU, torch.bfloat16))(views), direction
        )
        for actual, reference in zip(outputs_under_test, expected, strict=True):
            assert (actual - reference).norm() < 0.02 * reference.norm(), (kernel, stride, height, width)


class DoubledBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


class UntraceableSequential(nn.Sequential):
    def forward(self, x):
        return super().forward(x).reshape(len(x), -1)


class StandardizedConv(nn.Conv2d):
    def forward(self, x):
        weight = F.batch_norm(self.weight.reshape(1, len(self.weight), -1), None, None, training=True)
        return F.conv2d(x, weight.view_as(self.weight))


NORMS = {
    "in eval mode": lambda: nn.BatchNorm2d(6).eval(),
    "synchronised": lambda: nn.SyncBatchNorm(6),
    "without weights": lambda: nn.BatchNorm2d(6, affine=False),
    "without statistics": lambda: nn.BatchNorm2d(6, track_running_stats=False).eval(),
    "without momentum": lambda: nn.BatchNorm2d(6, momentum=None),
    "a subclass": lambda: DoubledBatchNorm(6),
}


@pytest.mark.parametrize("container", [nn.Sequential, UntraceableSequential])
@pytest.mark.parametrize("kind", NORMS)
def test_every_batch_norm_variant_matches_one_pass_per_view(kind, container):
    network = container(StandardizedConv(3, 6, 3, bias=False), NORMS[kind](), nn.ReLU(), nn.Flatten())
    reference = copy.deepcopy(network).double()
    views = torch.randn(3, 4, 3, 5, 5) + torch.arange(3).view(3, 1, 1, 1, 1)
    outputs_under_test = MultiViewWrapper(network, ExecutionConfig(CPU))(views, tracked_view_count=2)
    expected = [reference(view.double()) for view in views[:2]]
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), check_dtype=False, atol=1e-5, rtol=1e-5)
    expected = torch.stack([*expected, reference(views[2].double())])
    direction = torch.randn_like(expected)
    torch.testing.assert_close(
        compute_outputs_and_grads(network, outputs_under_test, direction),
        compute_outputs_and_grads(reference, expected, direction),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("disabled", ["norm", "winograd", "pooling"])
def test_each_fusion_can_be_disabled_without_changing_checkpoint_keys(make_trainer, disabled, monkeypatch):
    monkeypatch.setattr(torch_internals, "has_cpu_amx", lambda: False)

    def detect_fusions(trainer):
        network, relus = trainer.objective.student.backbone, []
        network.network[0][3].register_forward_hook(lambda *_: relus.append(1))
        network(torch.randn(2, 4, 3, 8, 8))
        classes = {type(layer) for layer in network.modules()}
        return {
            "norm": not relus,
            "winograd": cpu_layers.WinogradConv2d in classes,
            "pooling": cpu_layers.ChannelsLastMaxPool in classes,
        }

    fused, unfused = make_trainer(), make_trainer(unfused=[disabled])
    assert all(detect_fusions(fused).values()) and [
        name for name, is_applied in detect_fusions(unfused).items() if not is_applied
    ] == [disabled]
    assert list(fused.step_runner.state_dict()["objective"]) == list(unfused.step_runner.state_dict()["objective"])
