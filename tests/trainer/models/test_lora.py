import copy

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.func import functional_call

import fastssl
from fastssl.models.lora import LoraLinear, add_adapters, merge_adapters
from fastssl.models.transformers_backbone import wrap_if_transformers
from fastssl.runs.run_directory import RunDirectory
from fastssl.runtime.cuda_graph import find_capture_blocker
from support import transformers_models
from support.helpers import assert_same_weights, fail_at_step, load_run_weights, run_steps

LORA = {"recipe": "byol", "backbone": "test_vit", "size": 32, "lora_rank": 2, "optimiser": "adamw", "lr": 1e-3}
TIMM_ARGUMENTS = {"num_classes": 0, "img_size": 32, "embed_dim": 24, "depth": 2, "num_heads": 2}


def create_backbone(name):
    if name in transformers_models.MODELS:
        return wrap_if_transformers(transformers_models.create_model(name))
    return timm.create_model(name, **TIMM_ARGUMENTS).eval()


def list_changed_keys(before, after):
    assert before.keys() == after.keys()
    return {key for key in before if not torch.equal(before[key], after[key])}


# timm's BEiT reads `qkv.weight` without calling the layer. The SwiGLU model's checkpoint keys join two layers.
@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "beit_base_patch16_224", pytest.param("dinov2_swiglu", marks=pytest.mark.slow)]
)
def test_outputs_and_gradients_equal_those_of_the_original_model_with_merged_weights(name):
    original, images = create_backbone(name), torch.randn(2, 3, 32, 32)
    add_adapters(adapted := copy.deepcopy(original), rank=3)
    assert not list_changed_keys(original.state_dict(), merge_adapters(adapted).state_dict())
    layers = {key: layer for key, layer in adapted.named_modules() if isinstance(layer, LoraLinear)}
    assert layers.keys() == {key for key, layer in original.named_modules() if isinstance(layer, nn.Linear)}
    weights = {}
    for key, layer in layers.items():
        nn.init.normal_(layer.lora_up, std=0.1)
        update = (layer.in_features / 3) ** 0.5 * layer.lora_up @ layer.lora_down
        weights[f"{key}.weight"] = original.get_submodule(key).weight.detach() + update
    expected = functional_call(original, weights, (images,))
    torch.testing.assert_close(actual := adapted(images), expected, atol=1e-4, rtol=0)
    parameters = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    assert len(parameters) == 2 * len(layers)
    gradients = [torch.autograd.grad(features[:, 0].sum(), parameters) for features in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    original.load_state_dict(merge_adapters(adapted).state_dict())
    torch.testing.assert_close(original(images), expected, atol=1e-4, rtol=0)


def test_tied_weights_get_no_adapter():
    network = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    network[1].weight = network[0].weight
    add_adapters(network, rank=2)
    assert [type(layer) for layer in network] == [nn.Linear, nn.Linear, LoraLinear]


def test_a_backbone_without_linear_layers_is_rejected(make_trainer):
    with pytest.raises(fastssl.UsageError, match=r"--lora-rank 4 finds no trainable nn\.Linear"):
        make_trainer(lora_rank=4)


def test_adapters_do_not_prevent_graph_capture():
    add_adapters(backbone := create_backbone("vit_tiny_patch16_224"), rank=2)
    assert find_capture_blocker(backbone, [32]) is None


@pytest.mark.parametrize(
    "options",
    [{}, {"optimiser": "muon", "grad_checkpointing": True}, {"precision": "bf16", "experimental": ["copies"]}],
    ids=str,
)
def test_only_unfrozen_linear_weights_change_by_a_low_rank(make_trainer, device, options):
    trainer = make_trainer(device, **LORA | options, last_blocks=2, freeze=["*.mlp"])
    before = trainer.make_extractor().backbone.state_dict()
    run_steps(trainer, 0, 3)
    after = trainer.make_extractor().backbone.state_dict()
    expected_keys = {f"blocks.{index}.attn.{name}.weight" for index in (4, 5) for name in ("qkv", "proj")}
    assert list_changed_keys(before, after) == expected_keys
    assert {torch.linalg.matrix_rank(after[key] - before[key], atol=1e-6).item() for key in expected_keys} == {2}
    (target,) = trainer.objective.teachers["moving"].state_dict()
    assert target["backbone.network.blocks.5.attn.qkv.lora_up"].any()


@pytest.mark.slow
def test_a_transformers_vit_adapts_by_default_and_resumes_exactly(tiny_without_projector):
    transformers_models.save_model("dinov2_swiglu", "model")
    options = tiny_without_projector | {"backbone": None, "init": "model", "max_steps": 4, "checkpoint_every": 2}
    with fail_at_step(3):
        fastssl.train(**options, blend=[1], out="interrupted")
    assert_same_weights(run := fastssl.train(out="interrupted"), fastssl.train(**options, blend=[1]))
    initial = load_file(RunDirectory(run).initial_weights_path)
    assert {f"dinov2.{key}" for key in initial} <= load_file("model/model.safetensors").keys()
    linear_keys = {key for key, tensor in initial.items() if key.startswith("encoder.") and tensor.ndim == 2}
    assert list_changed_keys(initial, load_run_weights(run)) == linear_keys


@pytest.mark.slow
def test_a_run_saves_merged_weights_resumes_exactly_and_blends(tiny):
    torch.save(initial := timm.create_model("test_vit", num_classes=0, img_size=32).state_dict(), "vit.pt")
    options = tiny | LORA | {"init": "vit.pt", "max_steps": 4, "checkpoint_every": 2}
    run = RunDirectory("interrupted")
    with fail_at_step(3):
        fastssl.train(**options, out=run.path)
    assert not list_changed_keys(initial, load_file(run.initial_weights_path))
    linear_keys = {key for key, tensor in initial.items() if tensor.ndim == 2}
    assert list_changed_keys(initial, fastssl.load_backbone(run.path).state_dict()) == linear_keys
    assert_same_weights(fastssl.train(out=run.path), fastssl.train(**options))
    expected = {key: initial[key].lerp(tensor, 0.5) for key, tensor in load_run_weights(run.path).items()}
    torch.testing.assert_close(load_run_weights(fastssl.train(out=run.path, blend=[0.5])), expected)
