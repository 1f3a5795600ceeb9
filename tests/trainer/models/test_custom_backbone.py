"""A backbone and data that the user passes from Python."""

import copy

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import fastssl
from fastssl import UsageError, cli
from support.helpers import assert_same_weights, fail_at_step, load_run_weights


class CustomNet(nn.Module):
    """Has features typical of user code: `view`, `len`, dropout, an unused layer and a shared one."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.linear, self.unused = nn.Linear(4 * 14 * 14, 12), nn.Linear(3, 3)
        self.mix = self.tied = nn.Linear(12, 12)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().view(len(x), -1)
        return self.tied(self.mix(nn.functional.dropout(self.linear(x), 0.5, self.training)).tanh())


def build_headless_resnet():
    """Build a backbone as lightly's examples do. It returns [N, 512, 1, 1]."""
    return nn.Sequential(*list(torchvision.models.resnet18().children())[:-1]).eval()


@pytest.mark.parametrize("build_module", [CustomNet, pytest.param(build_headless_resnet, marks=pytest.mark.slow)])
def test_a_module_trains_and_its_weights_load_strictly_back(tiny, build_module, capsys):
    module = build_module()
    before = copy.deepcopy(module.state_dict())
    run = fastssl.train(**tiny | {"backbone": module, "max_steps": 4}, geo="affine", optimiser="muon", lr=0.02)
    assert capsys.readouterr().err.count("Commands cannot rebuild a custom module") == 1
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(load_file(run / "start.safetensors"), before, atol=0, rtol=0)
    unchanged = {name for name, tensor in load_run_weights(run).items() if torch.equal(tensor, before[name])}
    assert unchanged <= {"unused.weight", "unused.bias"}

    assert fastssl.eval(run, backbone=module)["images"] == 24
    trained = fastssl.load_backbone(run, module)
    module.load_state_dict(load_file(run / "backbone.safetensors"), strict=True)
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(trained(images), module.eval()(images), atol=1e-4, rtol=1e-4)
    with np.load(fastssl.embed(run, tiny["data"], "features.npz", backbone=module)) as archive:
        assert archive["embeddings"].shape == (91, module(images).shape[1])
    with pytest.raises(SystemExit, match="2"):
        cli.main(["eval", str(run)])
    assert "pass it again from Python" in capsys.readouterr().err


@pytest.mark.slow
def test_a_module_with_dropout_resumes_exactly_from_a_new_instance(tiny):
    options = tiny | {"backbone": CustomNet(), "checkpoint_every": 5, "branches": 2}
    with fail_at_step(8):
        fastssl.train(**options, out="interrupted")
    assert_same_weights(fastssl.train(out="interrupted", backbone=CustomNet()), fastssl.train(**options))


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (nn.Conv2d(3, 4, 3), {}, r"returns \[2, 4, 14, 14\] for 2 images, expected pooled features"),
        (CustomNet(), {"size": 24}, "cannot set up module:CustomNet for 24 px"),
        (CustomNet(), {"devices": 2}, "run your script with torchrun"),
        (CustomNet().requires_grad_(False), {}, "no parameter left to train"),
    ],
)
def test_a_module_that_cannot_train_is_rejected(tiny, module, options, message):
    with pytest.raises(UsageError, match=message):
        fastssl.train(**tiny | {"backbone": module} | options)


@pytest.mark.slow
def test_a_torch_dataset_and_an_array_train_like_the_same_images_in_a_file(tiny):
    images = np.random.default_rng(0).integers(0, 256, (30, 16, 16, 3), dtype=np.uint8)
    np.save("images.npy", images)
    sources = ("images.npy", images, TensorDataset(torch.from_numpy(images).permute(0, 3, 1, 2)))
    from_file, *from_memory = (fastssl.train(**tiny | {"data": data, "max_steps": 3}) for data in sources)
    for run in from_memory:
        assert_same_weights(run, from_file)
