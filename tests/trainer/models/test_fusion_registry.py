import logging
import re
from pathlib import Path
from typing import get_args

import pytest
import timm
import torch
from timm.models.vision_transformer import Block
from torch import nn

import fastssl
from fastssl.config.schema import Experimental, Fusion
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.fusion.registry import FUSIONS, FusionSpec
from fastssl.models.multi_view import MultiViewWrapper
from fastssl_pipelines.utils.terminal import logger

CPU = torch.device("cpu")


class CountingBlock(nn.Module):
    """A replacement for a ViT block that holds the same layers and counts its calls."""

    def __init__(self, block):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = block.norm1, block.attn, block.norm2, block.mlp
        self.call_count = 0

    def forward(self, x):
        self.call_count += 1
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


@pytest.fixture
def debug_logging():
    level = logger.level
    logger.setLevel(logging.DEBUG)
    yield
    logger.setLevel(level)


def test_a_fusion_can_replace_vit_blocks(monkeypatch):
    spec = FusionSpec(replace_module=lambda module: CountingBlock(module) if isinstance(module, Block) else None)
    monkeypatch.setitem(FUSIONS, "block", spec)
    vit, views = (
        timm.create_model("test_vit", num_classes=0, img_size=32, init_values=None),
        torch.randn(2, 3, 3, 32, 32),
    )
    wrapper = MultiViewWrapper(vit, ExecutionConfig(CPU, fusions=["norm", "block"]))
    features, expected = wrapper(views), torch.stack([vit(view) for view in views])
    torch.testing.assert_close(features, expected)
    grads, expected_grads = (torch.autograd.grad(x[..., 0].sum(), list(vit.parameters())) for x in (features, expected))
    torch.testing.assert_close(grads, expected_grads, atol=1e-4, rtol=1e-4)
    assert wrapper.applied_fusions == {"block": len(vit.blocks)}
    assert [block.call_count for block in wrapper.network.blocks] == [1] * len(vit.blocks)
    assert wrapper.network.state_dict().keys() == vit.state_dict().keys()
    assert all(type(block) is Block for block in vit.blocks)


def test_applied_fusions_are_logged_with_their_match_counts(debug_logging, capsys):
    MultiViewWrapper(timm.create_model("resnet18", num_classes=0), ExecutionConfig(CPU, fusions=["norm", "stem"]))
    assert "Fusions applied to ResNet: {'norm': 17, 'stem': 1}" in capsys.readouterr().err


def test_a_tracing_error_is_logged_once_and_the_network_still_runs(capsys):
    network = timm.create_model("mobilevit_xxs", num_classes=0)
    wrappers = [MultiViewWrapper(network, ExecutionConfig(CPU), is_student) for is_student in (True, False)]
    assert len(re.findall(r"Cannot trace ByobNet, so its layers are not fused: \w", capsys.readouterr().err)) == 1
    assert wrappers[0].applied_fusions == {} and wrappers[0](torch.randn(1, 2, 3, 64, 64)).shape == (1, 2, 320)


def test_every_fusion_option_is_registered():
    assert FUSIONS.keys() >= {*get_args(Fusion), *get_args(Experimental)}


def test_only_the_fusion_package_tests_fusion_names():
    pattern = re.compile(rf'"({"|".join(FUSIONS)})" (not )?in \S*fusions')
    paths = [path for path in Path(fastssl.__file__).parent.rglob("*.py") if path.parent.name != "fusion"]
    assert [path.name for path in paths if pattern.search(path.read_text())] == []
