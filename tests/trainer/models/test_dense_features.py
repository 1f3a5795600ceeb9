import copy

import pytest
import timm
import torch
from torch import nn

from fastssl import UsageError
from fastssl.models.convnets import CONVNETS
from fastssl.models.dense_features import DenseBackbone, has_feature_map
from fastssl.models.fusion.execution import ExecutionConfig
from fastssl.models.multi_view import MultiViewWrapper


def build_timm_model(name):
    return timm.create_model(name, num_classes=0, **({"img_size": 64} if "vit" in name else {}))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_byobnet"])
def test_outputs_equal_timms_forward_and_last_two_stages(name):
    model, images = build_timm_model(name).eval(), torch.randn(2, 3, 64, 64)
    pooled, feature_map = DenseBackbone(model)(images)
    assert torch.equal(pooled, model(images))
    fine, coarse = model.forward_intermediates(images, norm=True, intermediates_only=True)[-2:]
    assert torch.equal(feature_map, torch.cat([fine, nn.Upsample(fine.shape[2:], mode="bilinear")(coarse)], 1))


def test_a_vits_feature_map_holds_its_patch_tokens():
    model, images = build_timm_model("test_vit").eval(), torch.randn(2, 3, 64, 64)
    feature_map = DenseBackbone(model)(images).feature_map
    assert feature_map.shape == (2, 64, 4, 4)
    assert torch.equal(feature_map.flatten(2).mT, model.forward_features(images)[:, model.num_prefix_tokens :])


@pytest.mark.parametrize(("name", "depths"), [("convnet", [4]), ("convnet6", [2, 3, 4, 5, 6])])
def test_a_convnets_feature_map_holds_the_blocks_that_it_pools(name, depths):
    model, images = CONVNETS[name](3).eval(), torch.randn(2, 3, 16, 16)
    pooled, feature_map = DenseBackbone(model)(images)
    assert torch.equal(pooled, model(images))
    assert torch.equal(feature_map, torch.cat([getattr(model, "trunk", model)[:depth](images) for depth in depths], 1))


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_fused_dense_outputs_and_gradients_match_one_pass_per_view(name, is_checkpointed):
    model, views = build_timm_model(name), torch.randn(2, 4, 3, 64, 64)
    reference = DenseBackbone(copy.deepcopy(model))
    wrapper = MultiViewWrapper(model, ExecutionConfig(torch.device("cpu")), is_dense=True)
    if is_checkpointed:
        wrapper.enable_grad_checkpointing()
    outputs = list(wrapper(views))
    expected = [torch.stack(parts) for parts in zip(*map(reference, views), strict=True)]
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)
    directions = [torch.randn_like(output) for output in outputs]
    grads, expected_grads = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(tensors, list(network.parameters()), directions)])
        for tensors, network in ((outputs, model), (expected, reference))
    )
    assert (grads - expected_grads).norm() < 1e-3 * expected_grads.norm()
    assert ("norm" in wrapper.applied_fusions) == (name == "test_resnet")


def test_a_backbone_without_a_feature_map_is_rejected():
    with pytest.raises(UsageError, match="Sequential has no feature map"):
        DenseBackbone(nn.Sequential(nn.Flatten(), nn.Linear(12, 4)))


def test_a_timm_model_with_its_own_forward_or_a_hook_has_no_feature_map():
    class Inverted(timm.models.ResNet):
        def forward(self, images):
            return super().forward(-images)

    model = build_timm_model("test_resnet")
    assert has_feature_map(model) and not has_feature_map(Inverted(timm.models.resnet.BasicBlock, [1, 1, 1, 1]))
    model.register_forward_pre_hook(lambda _, inputs: -inputs[0])
    assert not has_feature_map(model)
