"""GPU-dependent decisions, tested with mocked device properties."""

import dataclasses
import importlib

import pytest
import timm
import torch
from torch import nn

from fastssl import UsageError
from fastssl.config.schema import SystemConfig
from fastssl.engine.execution import should_capture_graph
from fastssl.models.fusion.registry import select_fusions
from fastssl.runtime import gpu_support, hardware
from fastssl.runtime.distributed import SINGLE_PROCESS

CUDA = torch.device("cuda", 0)
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def mock_gpu(monkeypatch):
    def set_properties(capability=(9, 0), builds=CUDA_13):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)

    return set_properties


@pytest.mark.parametrize(
    ("capability", "builds", "message"),
    [
        ((7, 0), CUDA_13, "no kernels for the GPU .*7.0.*pytorch.org"),
        ((12, 0), CUDA_12, "no kernels"),
        ((6, 0), CUDA_12, "Triton does not run"),
        ((7, 0), CUDA_12, None),
        ((8, 9), CUDA_13, None),
        ((13, 0), CUDA_13, None),
    ],
)
def test_a_gpu_that_torch_or_triton_cannot_use_is_rejected_at_startup(mock_gpu, capability, builds, message):
    mock_gpu(capability, builds)
    if message is None:
        assert gpu_support.check_gpu_support(CUDA) is None
    else:
        with pytest.raises(UsageError, match=message):
            hardware.configure_device(CUDA)


def test_a_missing_compiler_or_header_is_reported_with_its_install_command(mock_gpu, monkeypatch, tmp_path):
    mock_gpu()
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"C compiler.*install gcc"):
        patch.delenv("CC", raising=False)
        patch.setenv("PATH", str(tmp_path))
        hardware.configure_device(CUDA)
    monkeypatch.setattr(gpu_support.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(UsageError, match=r"Python\.h.*-dev"):
        hardware.configure_device(CUDA)


@pytest.mark.parametrize(("hip", "backend", "options"), [(None, "nvidia", "CUDAOptions"), ("7.0", "amd", "HIPOptions")])
def test_a_register_limit_is_passed_only_if_the_backend_supports_it(monkeypatch, hip, backend, options):
    from fastssl_kernels.gpu.options import get_register_limit_option

    monkeypatch.setattr(torch.version, "hip", hip)
    fields = dataclasses.fields(getattr(importlib.import_module(f"triton.backends.{backend}.compiler"), options))
    assert set(get_register_limit_option(64)) == {"maxnreg"} & {field.name for field in fields}


def test_the_pooling_fusion_is_opt_in_on_a_gpu():
    assert "pooling" in select_fusions(SystemConfig(), torch.device("cpu"), torch.bfloat16)
    assert "pooling" not in select_fusions(SystemConfig(), CUDA, torch.bfloat16)
    assert "pooling" in select_fusions(SystemConfig(experimental=["pooling"]), CUDA, torch.bfloat16)


class LambdaModule(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


@pytest.mark.parametrize(
    "network",
    [
        lambda: timm.create_model("edgenext_xx_small", num_classes=0),
        lambda: timm.create_model("vit_small_patch16_dinov3", num_classes=0, depth=1),
        lambda: LambdaModule(lambda x: x / x.max().item()),
        lambda: LambdaModule(lambda x: x[x > 0]),
        lambda: LambdaModule(lambda x: x * torch.rand(())),
        lambda: LambdaModule(lambda x: x + torch.tensor([1.0, 2, 3], device=x.device).view(3, 1, 1)),
    ],
)
def test_auto_trains_without_a_graph_that_could_not_be_captured(network, capsys):
    assert not should_capture_graph("auto", CUDA, SINGLE_PROCESS, network(), {64})
    assert "runs without one" in capsys.readouterr().err
    with pytest.raises(UsageError, match="cannot capture this backbone"):
        should_capture_graph("on", CUDA, SINGLE_PROCESS, network(), {64})


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "test_efficientnet",
        "test_convnext",
        pytest.param("swin_tiny_patch4_window7_224", marks=pytest.mark.slow),
        "test_vit",
    ],
)
def test_backbones_that_have_been_captured_on_a_gpu_keep_their_graph(make_trainer, name):
    backbone = make_trainer(backbone=name, size=64, scales=[0.5, 1]).backbone
    assert should_capture_graph("auto", CUDA, SINGLE_PROCESS, backbone, {32, 64})


def test_a_gpus_generator_is_saved_and_restored(monkeypatch):
    restored = []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: torch.tensor([device.index + 7]))
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: restored.append((state.item(), device)))
    hardware.set_rng_state(hardware.get_rng_state(CUDA), CUDA)
    assert restored == [(7, CUDA)]
