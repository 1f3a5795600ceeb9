"""Runs the blocks of timm's ViT with each elementwise operation inside an int8 linear layer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.runtime.torch_internals import has_hooks
from fastssl_kernels.ops.int8_linear import Int8Linear

TIMM_MODULE = "timm.models.vision_transformer"
BLOCK_CLASSES = ["Block", "LayerNorm", "Attention", "Linear", "Linear", "LayerNorm", "Mlp", "Linear", "GELU", "Linear"]
OPTIONAL_CLASSES = {"LayerScale", "Identity", "Dropout", "DropPath"}

LayerGetter = Callable[[Tensor], Int8Linear | None]  # maps a weight to its layer, or to None if it is unsupported
Tokens = Literal["all", "class", "class and patches"]  # the last computes the class token exactly as "class" does


def _is_unmodified(module: nn.Module) -> bool:
    return not any(has_hooks(child) or "forward" in vars(child) for child in module.modules())


def _is_plain_block(block: Any) -> bool:
    """Most of timm's options add or replace a module, and so exclude a block."""
    if type(block).__module__ != TIMM_MODULE or not _is_unmodified(block):
        return False
    names = [type(module).__name__ for module in block.modules()]
    if [name for name in names if name not in OPTIONAL_CLASSES] != BLOCK_CLASSES:
        return False
    is_exact_gelu = getattr(block.mlp.act, "approximate", "none") == "none"
    return is_exact_gelu and block.norm1.weight is not None and block.norm2.weight is not None


def _pools_class_token(network: Any) -> bool:
    is_vit = type(network).__module__ == TIMM_MODULE and type(network).__name__ == "VisionTransformer"
    return is_vit and network.global_pool == "token" and network.attn_pool is None and _is_unmodified(network)


def _run_block(block: Any, layers: list[Int8Linear], tokens: Tokens, x: Tensor, **options: Any) -> Tensor:
    if options.get("attn_mask") is not None or options.get("is_causal"):
        return type(block).forward(block, x, **options)
    (qkv, proj, fc1, fc2), attn, mlp = layers, block.attn, block.mlp
    heads = qkv(x, attn.qkv.bias, norm=block.norm1).unflatten(2, (3, attn.num_heads, -1))
    query, key, value = heads.permute(2, 0, 3, 1, 4)

    def compute_outputs(token_count: int | None) -> Tensor:
        attended = F.scaled_dot_product_attention(query[:, :, :token_count], key, value).transpose(1, 2).flatten(2)
        y = proj(attended, attn.proj.bias, gain=getattr(block.ls1, "gamma", None), residual=x[:, :token_count])
        hidden = fc1(y, mlp.fc1.bias, norm=block.norm2, applies_gelu=True)
        return fc2(hidden, mlp.fc2.bias, gain=getattr(block.ls2, "gamma", None), residual=y)

    outputs = compute_outputs(1 if tokens == "class" else None)
    return torch.cat([compute_outputs(1), outputs[:, 1:]], 1) if tokens == "class and patches" else outputs


@contextmanager
def fuse_vit_blocks(network: Any, get_layer: LayerGetter, is_pooled: bool) -> Iterator[None]:
    """`network` is in evaluation mode. If `is_pooled`, only its `forward` is called, which may need only one token."""
    last_block = network.blocks[-1] if _pools_class_token(network) else None
    with ExitStack() as stack:
        for block in filter(_is_plain_block, network.modules()):
            layers = [get_layer(layer.weight) for layer in block.modules() if isinstance(layer, nn.Linear)]
            if all(layers):
                tokens: Tokens = "all" if block is not last_block else "class" if is_pooled else "class and patches"
                block.forward = partial(_run_block, block, layers, tokens)  # type: ignore[arg-type]
                stack.callback(delattr, block, "forward")
        yield
