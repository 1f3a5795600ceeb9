import copy
import json
import logging
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fastssl import UsageError
from fastssl.models.dense_features import DenseBackbone
from fastssl.models.transformers_backbone import (
    build_transformers_backbone,
    get_transformers_config,
    load_transformers_backbone,
    read_transformers_config,
    wrap_if_transformers,
)
from fastssl.optim.parameter_groups import freeze_all_but_last_blocks
from support.helpers import run_command
from support.transformers_models import MEAN, MODELS, STD, compute_library_features, create_model, save_model

transformers = pytest.importorskip("transformers")


def update_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


@pytest.mark.parametrize("name", MODELS)
def test_features_equal_the_librarys_when_loaded_wrapped_and_rebuilt(name):
    model = save_model(name, "model")
    backbone = load_transformers_backbone("model").eval()
    config = json.loads(json.dumps(read_transformers_config("model")))
    rebuilt = build_transformers_backbone(config).eval()
    rebuilt.load_state_dict(backbone.state_dict())
    wrapped = wrap_if_transformers(model)
    rebuilt_wrapped = build_transformers_backbone(get_transformers_config(wrapped)).eval()
    rebuilt_wrapped.load_state_dict(wrapped.state_dict())
    assert str(Path.cwd()) not in json.dumps(get_transformers_config(backbone))
    for size in (48, 32):  # descending, because the library's Swin keeps the window shifts of its smallest input
        images = torch.randn(2, 3, size, size)
        expected = compute_library_features(model, images, interpolate_pos_encoding=True)
        for network in (backbone, rebuilt, wrapped, rebuilt_wrapped):
            network(torch.randn(2, 3, 16, 16))  # this must not change later results
            torch.testing.assert_close(network(images), expected, atol=1e-5, rtol=0)
    saved_keys = {key.removeprefix(f"{model.base_model_prefix}.") for key in load_file("model/model.safetensors")}
    assert backbone.state_dict().keys() <= saved_keys
    with torch.device("meta"):
        assert build_transformers_backbone(config).state_dict().keys() == backbone.state_dict().keys()


@pytest.mark.parametrize("name", MODELS)
def test_feature_maps_and_gradients(name):
    backbone = wrap_if_transformers(create_model(name)).requires_grad_()
    images = torch.randn(2, 3, 48, 48)
    pooled, feature_map = DenseBackbone(backbone)(images)
    shapes = {"resnet": (40, 6, 6), "convnext": (40, 6, 6), "swin": (24, 12, 12)}
    assert feature_map.shape[1:] == shapes.get(name, (16, 6, 6))
    torch.testing.assert_close(pooled, backbone(images))
    pooled.square().sum().backward()
    assert [key for key, parameter in backbone.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("name", ["dinov2_registers", "dinov3", "mae", "deit", "clip", "siglip"])
def test_a_feature_map_has_the_layout_of_the_image(name):
    backbone = DenseBackbone(wrap_if_transformers(create_model(name)))
    images = torch.zeros(2, 3, 32, 32)
    images[1, :, 8:16, 24:32] = torch.randn(3, 8, 8) * 3
    blank_map, changed_map = backbone(images).feature_map
    assert divmod((changed_map - blank_map).norm(dim=0).argmax().item(), 4) == (1, 3)


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("dinov2", ("encoder.layer.2.", "layernorm.")),
        ("resnet", ("encoder.stages.2.",)),
        ("swin", ("encoder.layers.1.blocks.1.", "layernorm.")),
        ("siglip", ("encoder.layers.2.", "post_layernorm.", "head.")),
    ],
)
def test_only_the_last_block_and_later_layers_stay_trainable(name, prefixes):
    backbone = wrap_if_transformers(create_model(name))
    freeze_all_but_last_blocks(backbone, 1)
    for key, parameter in backbone.model.named_parameters():
        assert parameter.requires_grad == key.startswith(prefixes), key


def test_gradient_checkpointing_recomputes_blocks_and_keeps_the_gradients():
    backbone = wrap_if_transformers(create_model("dinov2")).train()
    checkpointed, calls, images = copy.deepcopy(backbone), [], torch.randn(2, 3, 32, 32)
    checkpointed.set_grad_checkpointing()
    checkpointed.model.encoder.layer[0].norm1.register_forward_hook(lambda *_: calls.append(1))
    for network in (backbone, checkpointed):
        network(images).square().sum().backward()
    assert len(calls) == 2
    torch.testing.assert_close(*([value.grad for value in model.parameters()] for model in (backbone, checkpointed)))


def test_rgb_filters_are_adapted_to_one_channel():
    model, images = save_model("vit", "model"), torch.randn(2, 1, 32, 32)
    expected = compute_library_features(model, images.expand(-1, 3, -1, -1))
    torch.testing.assert_close(load_transformers_backbone("model", in_channels=1).eval()(images), expected)


def test_heads_are_logged_in_one_line_and_the_library_prints_nothing(caplog, capfd):
    save_model("clip", "model")
    capfd.readouterr()
    with caplog.at_level(logging.INFO, "fastssl"):
        read_transformers_config("model")
        load_transformers_backbone("model")
    heads = "logit_scale, text_model, text_projection, visual_projection"
    assert caplog.messages == [f"Loaded CLIPVisionModel from model, without its {heads}"]
    assert "".join(capfd.readouterr()).strip() in ("", caplog.messages[0])


@pytest.mark.parametrize(
    ("processor", "options", "expected"),
    [
        ("BitImageProcessor", {"size": {"shortest_edge": 256}}, (224, 0.875, "center", "bicubic")),
        ("ViTImageProcessor", {}, (224, 1.0, "squash", "bilinear")),
        ("DeiTImageProcessor", {}, (224, 0.875, "squash", "bicubic")),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}, (224, 0.875, "center", "bicubic")),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}, (384, 1.0, "squash", "bicubic")),
    ],
)
def test_preprocessing_is_read_from_the_image_processor(processor, options, expected):
    save_model("dinov2", "model")
    getattr(transformers, processor)(**options, image_mean=MEAN, image_std=STD).save_pretrained("model")
    config = load_transformers_backbone("model").pretrained_cfg
    assert (config["input_size"][-1], config["crop_pct"], config["crop_mode"], config["interpolation"]) == expected
    assert (config["mean"], config["std"]) == (MEAN, STD)


def test_a_missing_image_processor_is_logged_and_an_unsupported_one_is_rejected(caplog):
    create_model("dinov2").save_pretrained("model")
    assert load_transformers_backbone("model").pretrained_cfg["mean"] == (0.485, 0.456, 0.406)
    assert "no preprocessor_config.json" in caplog.text
    transformers.MobileViTImageProcessor().save_pretrained("model")  # it converts to BGR
    with pytest.raises(UsageError, match="does more than resize and normalise"):
        load_transformers_backbone("model")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_hidden_layers": 4}, r"its weights lack 16 tensor\(s\) \(layers.3"),
        ({"num_hidden_layers": 2}, r"lacks 16 of its tensors \(layers.2"),
        ({"intermediate_size": 32}, r"layers.0.mlp.fc1.bias has shape \[24\], expected \[32\]"),
        ({"model_type": "bert"}, "type bert, which is not an image encoder"),
        ({"model_type": "wav2vec2"}, "type wav2vec2, which is not an image encoder"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantised"),
        ({"model_type": "unknown", "auto_map": {"AutoConfig": "custom.Config"}}, "custom code"),
    ],
)
def test_a_checkpoint_that_does_not_fit_gets_one_line(values, message):
    save_model("vit", "model")
    Path("model/custom.py").write_text("open('executed', 'w')")
    update_json("model/config.json", **values)
    with pytest.raises(UsageError, match=message) as error:
        load_transformers_backbone("model")
    assert "\n" not in str(error.value) and not Path("executed").exists()


def test_a_config_does_not_select_attention_kernels():
    save_model("dinov2", "model")
    config = read_transformers_config("model")
    config["model"] |= dict.fromkeys(("attn_implementation", "_attn_implementation_internal"), "eager")
    update_json("model/config.json", **config["model"])
    for backbone in (load_transformers_backbone("model"), build_transformers_backbone(config)):
        assert backbone.model.config._attn_implementation == "sdpa"


def test_incomplete_weights_get_one_line():
    save_model("dinov2", "model")
    path = Path("model/model.safetensors")
    content = path.read_bytes()
    save_file({key: tensor for key, tensor in load_file(path).items() if key != "layernorm.bias"}, "incomplete")
    Path("incomplete").replace(path)
    with pytest.raises(UsageError, match=r"lack 1 tensor\(s\) \(layernorm.bias\)"):
        load_transformers_backbone("model")
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(UsageError, match=r"^cannot load the transformers model model: [^\n]+$"):
        load_transformers_backbone("model")


def test_a_missing_library_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="run `pip install transformers`"):
        load_transformers_backbone("model")
    module = nn.Identity()
    assert wrap_if_transformers(module) is module


@pytest.mark.slow
def test_other_models_do_not_import_the_library():
    code = "import sys, fastssl.training.train, fastssl.exporting.export; sys.exit('transformers' in sys.modules)"
    assert run_command([sys.executable, "-c", code]).returncode == 0
