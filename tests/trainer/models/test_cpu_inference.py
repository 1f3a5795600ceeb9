import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional as F

import fastssl
from fastssl.models.dense_features import DenseBackbone
from fastssl.models.fusion import cpu_inference
from fastssl_kernels.cpu.matmul import CPU_FEATURES
from fastssl_kernels.ops import transformer
from fastssl_kernels.ops.int8_linear import Int8Linear

requires_avx2 = pytest.mark.skipif(not CPU_FEATURES.get("avx2"), reason="int8 products need AVX2")


def compute_relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def apply_int8_linear(rows, weight, bias=None):
    """Each row is the second token of an image whose estimated mean is zero, so all of it is multiplied in int8."""
    return Int8Linear(weight)(torch.stack([torch.zeros_like(rows), rows], 1), bias)[:, 1]


@requires_avx2
@pytest.mark.parametrize(("row_count", "in_features"), [(1, 128), (7, 384), (200, 4096)])
def test_int8_linear_matches_torch_for_rows_of_any_scale(row_count, in_features):
    x = torch.randn(row_count, in_features) * torch.logspace(-8, 8, row_count)[:, None]
    weight = torch.randn(64, in_features)
    assert 1e-3 < compute_relative_error(apply_int8_linear(x, weight), F.linear(x.double(), weight.double())) < 0.02


@requires_avx2
@pytest.mark.parametrize("density", [1, 0.5, 0.1, 0.01])
def test_int8_linear_does_not_overflow_on_rows_that_are_parallel_to_the_weights(density):
    signs = torch.randn(32, 512).sign() * (torch.rand(32, 512) < density)
    rows = torch.cat([signs, -signs, signs.abs(), -signs.abs(), signs * torch.rand(32, 512), torch.zeros(32, 512)])
    bias = torch.randn(len(rows))
    errors = apply_int8_linear(rows, rows, bias) - F.linear(rows, rows, bias)
    assert (errors.abs() <= 0.03 * torch.outer(*[rows.norm(dim=1)] * 2) + 1e-6).all()


@requires_avx2
def test_int8_linear_multiplies_the_mean_token_of_each_image_in_float32():
    x, weight = torch.randn(3, 5, 7, 256) + 1000 * torch.randn(3, 1, 1, 256), torch.randn(32, 256)
    assert compute_relative_error(Int8Linear(weight)(x), F.linear(x, weight)) < 1e-4


@requires_avx2
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_int8_linear_propagates_non_finite_values_to_their_image_alone(value):
    x = torch.randn(3, 128)
    x[1, 5] = value
    assert apply_int8_linear(x, torch.randn(32, 128)).isfinite().sum(1).tolist() == [32, 0, 32]


@requires_avx2
@torch.no_grad()
def test_a_weight_is_quantized_again_after_it_changes():
    layer, x, mode = torch.nn.Linear(256, 256), torch.randn(2, 9, 256), cpu_inference.CpuInferenceMode(uses_int8=True)
    for _ in range(2):
        layer.load_state_dict(torch.nn.Linear(256, 256).state_dict())
        with mode:
            actual = layer(x)
        assert 1e-3 < compute_relative_error(actual, layer(x)) < 0.02


@requires_avx2
@pytest.mark.parametrize(("query_count", "key_count", "logit_scale"), [(1, 1, 1), (70, 33, 1), (257, 257, 5)])
def test_attention_matches_torch(query_count, key_count, logit_scale):
    query = (logit_scale * torch.randn(2, query_count, 3, 64)).transpose(1, 2)
    key, value = torch.randn(2, key_count, 2, 3, 64).permute(2, 0, 3, 1, 4)
    expected = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
    assert compute_relative_error(transformer.apply_attention(query, key, value), expected) < 0.01
    query[0, 0, 0, 0] = torch.nan
    assert transformer.apply_attention(query, key, value)[0, 0, 0].isnan().all()


@requires_avx2
@pytest.mark.parametrize("key_count", [1, 4, 5, 1370])
def test_attention_does_not_overflow_on_equal_tokens(key_count):
    tokens = torch.full((1, 2, key_count, 64), 3.0)
    torch.testing.assert_close(transformer.apply_attention(tokens, tokens, -tokens), -tokens)


def test_gelu_matches_torch():
    x = torch.cat([torch.linspace(-30, 30, 10_001), torch.tensor([torch.nan])])
    torch.testing.assert_close(transformer.apply_gelu(x), F.gelu(x), rtol=0, atol=2e-4, equal_nan=True)


def create_block(**options):
    block = timm.models.vision_transformer.Block(256, 4, qkv_bias=True, **options).eval()
    for parameter in block.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_()
    return block


@requires_avx2
@torch.no_grad()
@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"init_values": 1, "drop_path": 0.5}, True),
        ({"norm_layer": partial(torch.nn.LayerNorm, eps=3, bias=False), "proj_bias": False}, True),
        ({"norm_layer": partial(torch.nn.LayerNorm, elementwise_affine=False)}, False),
        ({"norm_layer": timm.layers.RmsNorm}, False),
        ({"act_layer": partial(torch.nn.GELU, "tanh")}, False),
        ({"qk_norm": True}, False),
        ({"scale_mlp_norm": True}, False),
        ({"mlp_layer": timm.layers.SwiGLU}, False),
    ],
)
def test_a_vit_block_matches_timm_whether_or_not_it_is_fused(options, is_fused):
    block, x = create_block(**options), 2 * torch.randn(3, 50, 256) + 5 * torch.randn(3, 50, 1)
    with cpu_inference.CpuInferenceMode(uses_int8=True).apply_to(block):
        assert ("forward" in vars(block)) == is_fused
        actual, causal = block(x), block(x, is_causal=True)
    assert "forward" not in vars(block)
    assert 1e-4 < compute_relative_error(actual - x, block(x) - x) < 0.03
    assert compute_relative_error(causal - x, block(x, is_causal=True) - x) < 0.03


@requires_avx2
@torch.no_grad()
def test_a_hook_inside_a_vit_block_is_called():
    block, shapes = create_block(), []
    block.mlp.act.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    with cpu_inference.CpuInferenceMode(uses_int8=True).apply_to(block):
        block(torch.randn(2, 5, 256))
    assert shapes == [(2, 5, 1024)]


@requires_avx2
@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"reg_tokens": 2}, {"global_pool": "avg"}, {"global_pool": "map"}], ids=str)
def test_a_fused_vit_has_the_same_features_with_and_without_its_feature_map(options):
    model = timm.models.VisionTransformer(48, num_classes=0, embed_dim=256, num_heads=4, depth=2, **options).eval()
    images, mode = torch.randn(3, 3, 48, 48), cpu_inference.CpuInferenceMode(uses_int8=True)
    with mode.apply_to(model, is_pooled=True):
        pooled, token_count = model(images), model.forward_features(images).shape[1]
    with mode.apply_to(model):
        dense = DenseBackbone(model)(images)
    expected = DenseBackbone(model)(images)
    assert (token_count == 1) == ("global_pool" not in options)
    torch.testing.assert_close(pooled, dense.pooled)
    assert compute_relative_error(pooled, expected.pooled) < 0.03
    assert compute_relative_error(dense.feature_map.movedim(1, 3), expected.feature_map.movedim(1, 3)) < 0.03


@torch.no_grad()
@pytest.mark.parametrize("size", [(28, 32), (45, 23)])
def test_a_patch_embedding_matches_the_convolution(size):
    conv, images = torch.nn.Conv2d(4, 10, (14, 8), (14, 8)), torch.randn(2, 4, *size)
    with cpu_inference.CpuInferenceMode(uses_int8=False):
        actual = conv(images)
    torch.testing.assert_close(actual, conv(images))


def test_unsupported_arguments_run_in_torch():
    query, mask = torch.randn(1, 4, 5, 64), torch.rand(5, 5) > 0.3
    images, weight = torch.randn(8, 32, 8, 8), torch.randn(32, 32, 3, 3)

    def run_operations():
        return [
            F.scaled_dot_product_attention(query, query, query, mask | torch.eye(5, dtype=bool)),
            F.scaled_dot_product_attention(query, query, query, is_causal=True),
            F.gelu(query.view(1, 1, -1), approximate="tanh"),
            F.conv2d(images, weight, None, (3, 3), (1, 1), (1, 1), 1),
            F.conv2d(images, weight, padding=2),
            F.linear(query.view(1, 1, -1), torch.nn.Parameter(torch.ones(257, 1280), False)),
        ]

    with cpu_inference.CpuInferenceMode(uses_int8=True):
        actual = run_operations()
    torch.testing.assert_close(actual, run_operations(), rtol=0, atol=0)


@requires_avx2
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("vit_tiny_patch16_224", {"embed_dim": 256, "num_heads": 4, "depth": 2, "img_size": 48}), ("resnet10t", {})],
)
def test_embed_matches_timm_and_only_int8_loses_precision(name, arguments):
    model = timm.create_model(name, num_classes=0, **arguments).eval()
    images = np.random.default_rng(0).integers(256, size=(9, 48, 48, 3), dtype=np.uint8)
    np.save("images.npy", images)
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = model(((torch.from_numpy(images) / 255 - mean) / std).movedim(3, 1)).detach()
    errors = {}
    for precision in ("fp32", "int8"):
        with np.load(fastssl.embed(model, "images.npy", "out.npz", "cpu", precision, size=48)) as arrays:
            errors[precision] = compute_relative_error(torch.from_numpy(arrays["embeddings"]), expected)
    assert errors["fp32"] < 2e-5 and errors["int8"] < 0.04  # eight layers, of about 1% each
    assert (errors["int8"] > errors["fp32"]) == name.startswith("vit")


@pytest.mark.slow
def test_commands_on_a_convnet_import_neither_timm_nor_the_compiler(finished_run):
    np.save("images.npy", np.zeros((1, 16, 16, 3), np.uint8))
    code = f"""
import sys, fastssl
fastssl.export({str(finished_run)!r}, "model.safetensors")
fastssl.embed({str(finished_run)!r}, "images.npy", "out.npz", "cpu")
print(*{{"timm", "torchvision", "torch._dynamo"}}.intersection(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
