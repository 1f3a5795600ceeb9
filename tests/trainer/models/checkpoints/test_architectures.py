import pytest
import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN

from fastssl.config.backbone_spec import BackboneSpec
from fastssl.models import backbones, checkpoints


def make_shapes(spec):
    with torch.device("meta"):
        return backbones.build_backbone(spec).state_dict()


@pytest.mark.parametrize(
    "spec",
    [
        BackboneSpec(name="convnet"),
        BackboneSpec(name="convnet6", bands=5),
        BackboneSpec(name="convnet6r"),
        BackboneSpec(name="resnet50"),
        BackboneSpec(name="wide_resnet50_2", bands=1),
        BackboneSpec(name="resnet18", small_stem=True),
        BackboneSpec(name="resnet18d"),
        BackboneSpec(name="convnext_tiny", patch=4, bands=4),
        BackboneSpec(name="vit_tiny_patch16_224", patch=16, arguments={"img_size": 32, "depth": 2, "init_values": 1}),
        BackboneSpec(name="test_vit", patch=16, arguments={"img_size": 64}),
    ],
    ids=lambda spec: spec.name,
)
def test_the_spec_is_recovered_from_names_and_shapes(spec):
    state = {name: torch.zeros(()).expand(tensor.shape) for name, tensor in make_shapes(spec).items()}
    assert checkpoints.infer_backbone_spec(checkpoints.make_checkpoint("file", state)) == spec


def test_equal_shapes_are_listed_unless_the_file_records_its_architecture():
    state = make_shapes(BackboneSpec(name="resnet34d"))
    with pytest.raises(checkpoints.UnknownArchitectureError, match=r"several architectures \(resnet34d, resnetaa34d\)"):
        checkpoints.infer_backbone_spec(checkpoints.make_checkpoint("file", state))
    for name, content in {"file": {"arch": "resnetaa34d", "model": state}, "resnetaa34d.pth": state}.items():
        assert checkpoints.infer_backbone_spec(checkpoints.make_checkpoint(name, content)).name == "resnetaa34d"


def test_an_unknown_architecture_is_rejected():
    with torch.device("meta"):
        checkpoint = checkpoints.make_checkpoint("file", torchvision.models.squeezenet1_1().state_dict())
    with pytest.raises(checkpoints.UnknownArchitectureError, match="pass its timm name as --backbone"):
        checkpoints.infer_backbone_spec(checkpoint)


@pytest.mark.parametrize(
    ("name", "prefix", "expected_mean"),
    [
        ("dino_deitsmall16_pretrain.pth", "", IMAGENET_DEFAULT_MEAN),
        ("mae_pretrain_vit_base.pth", "model.", IMAGENET_DEFAULT_MEAN),
        ("weights.pth", "", ()),
        ("weights.pth", "model.", ()),
        ("weights.pth", "state_dict.module.", ()),
    ],
)
def test_a_plain_timm_state_dict_implies_no_statistics(name, prefix, expected_mean):
    state = timm.create_model("test_vit", num_classes=0).state_dict(prefix=prefix)
    assert checkpoints.make_checkpoint(name, state).mean == expected_mean
