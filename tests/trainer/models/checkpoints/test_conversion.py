from collections import OrderedDict

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from timm.models import swin_transformer, vision_transformer
from torch import nn

from fastssl.models import checkpoints
from fastssl_pipelines.utils.errors import UsageError


def build_model(name, **arguments):
    return timm.create_model(name, num_classes=0, **arguments)


def build_swin(window_size):
    arguments = {"embed_dim": 8, "depths": (1, 1), "num_heads": (2, 2), "window_size": window_size, "img_size": 96}
    return build_model("swin_tiny_patch4_window7_224", **arguments)


def convert_state(state, backbone):
    return checkpoints.convert_checkpoint(backbone, checkpoints.make_checkpoint("file", state), "the backbone")


RESIZED_MODELS = {
    "absolute": (lambda size: build_model("test_vit", img_size=16 * size), vision_transformer),
    "relative": (build_swin, swin_transformer),
}


@pytest.mark.parametrize("table", RESIZED_MODELS)
def test_a_position_table_is_resampled_as_timm_does_and_restored_exactly(table, save_file, tmp_path, capsys):
    build, module = RESIZED_MODELS[table]
    state, backbone = build(6).state_dict(), build(4)
    path = save_file(state)
    checkpoints.load_checkpoint_weights(backbone, checkpoints.read_checkpoint(path), "model")
    assert "resampled" in capsys.readouterr().err
    torch.testing.assert_close(backbone.state_dict(), module.checkpoint_filter_fn(state, backbone))
    checkpoints.write_checkpoint_like(path, backbone, tmp_path / "output")
    torch.testing.assert_close(torch.load(tmp_path / "output"), state, rtol=0, atol=0)

    name = next(name for name in state if "pos" in name)
    backbone.get_parameter(name).add_(0.5)
    checkpoints.write_checkpoint_like(path, backbone, tmp_path / "output")
    torch.testing.assert_close(torch.load(tmp_path / "output")[name], state[name] + 0.5)


def test_rgb_filters_are_adapted_but_not_exported(save_file, tmp_path):
    model, backbone = build_model("test_resnet").eval(), build_model("test_resnet", in_chans=1).eval()
    path = save_file(model.state_dict())
    checkpoints.load_checkpoint_weights(backbone, checkpoints.read_checkpoint(path), "model")
    images = torch.randn(2, 1, 32, 32)
    torch.testing.assert_close(backbone(images), model(images.expand(-1, 3, -1, -1)))
    with pytest.raises(UsageError, match="has 3 input channels, but the model has 1"):
        checkpoints.write_checkpoint_like(path, backbone, tmp_path / "output")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_safetensors_file_is_exported_without_rounding(dtype, tmp_path):
    model, backbone = timm.create_model("test_vit").to(dtype), build_model("test_vit")
    safetensors.torch.save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    checkpoints.write_checkpoint_like(path, backbone, tmp_path / "output", {"origin": "test"})
    expected = model.state_dict() | backbone.state_dict()
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "output"), expected, rtol=0, atol=0)
    assert convert_state(model.state_dict(), backbone)["pos_embed"].equal(model.pos_embed.float())


def test_old_files_without_batch_counts_load():
    model = build_model("test_resnet")
    state = {name: tensor for name, tensor in model.state_dict().items() if "num_batches" not in name}
    torch.testing.assert_close(convert_state(state, model), state)


def test_a_sequential_of_any_timm_model_loads():
    model = build_model("test_efficientnet")
    torch.testing.assert_close(convert_state(nn.Sequential(*model.children()).state_dict(), model), model.state_dict())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: nn.Sequential(*list(model.children())[:-1]),
        lambda model: nn.Sequential(OrderedDict(backbone=nn.Sequential(*list(model.children())[:-1]))),
    ],
)
def test_a_custom_module_takes_timm_weights(wrap):
    with torch.device("meta"):
        model, module = timm.create_model("resnet18"), wrap(torchvision.models.resnet18())
    state = model.state_dict()
    mapping = checkpoints.mapping.find_mapping(checkpoints.make_checkpoint("file", state), module)
    assert list(mapping.sources.values()) == [name for name in state if not name.startswith("fc.")]


def test_a_custom_module_with_more_than_a_backbone_takes_its_own_state():
    module = nn.Sequential(OrderedDict(backbone=build_model("test_resnet"), neck=nn.Linear(96, 4)))
    torch.testing.assert_close(convert_state({"state_dict": module.state_dict()}, module), module.state_dict())


@pytest.mark.parametrize(
    ("file_name", "backbone_name", "message"),
    [
        (
            "resnet50",
            "resnet18",
            r"at layer1.0.conv1.weight, which has shape \[64, 64, 1, 1\] in the file, expected \[64, 64, 3, 3\]",
        ),
        ("resnet34", "resnet18", r"lacks 80 of its 218 tensors \(layer1.2.conv1.weight"),
        ("resnet18", "resnet34", r"at layer1.2.conv1.weight, which is missing"),
    ],
)
def test_a_mismatch_names_the_key_the_shapes_and_the_architecture(file_name, backbone_name, message):
    with torch.device("meta"):
        state, backbone = timm.create_model(file_name).state_dict(), build_model(backbone_name)
    with pytest.raises(UsageError, match=f"{message}.*: its architecture is {file_name}$"):
        convert_state(state, backbone)


@pytest.mark.parametrize("arguments", [{"init_values": 1e-5}, {"reg_tokens": 1}, {"img_size": (160, 80)}])
def test_a_vit_with_other_tensors_is_rejected(arguments):
    with pytest.raises(UsageError, match="does not fit"):
        convert_state(build_model("test_vit", **arguments).state_dict(), build_model("test_vit"))
