"""Gives a vision model of transformers the interface of a timm model without a classifier."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.models.transformers_backbone.image_processor import make_pretrained_cfg
from fastssl.models.transformers_backbone.library import map_checkpoint_keys

TOKEN_PATTERNS = ("*_token", "*_tokens", "*.position_embedding*", "*.relative_position_bias_table", "*.probe")


def has_pooler_head(model_config: Any) -> bool:
    """Whether the pooler is a dense layer on the class token. That is part of a classifier, and usually untrained."""
    return hasattr(model_config, "pooler_act")


def _convert_to_checkpoint_keys(backbone: Any, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
    for checkpoint_key, model_keys in backbone.checkpoint_keys.items():
        keys = [f"{prefix}model.{key}" for key in model_keys]
        if all(key in state for key in keys):
            tensors = [state.pop(key) for key in keys]
            state[prefix + checkpoint_key] = torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _pad_to_window_size(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Pad a Swin feature map that is smaller than a window. The library would shrink the window permanently."""
    layer.shift_size = layer.configured_shift_size if min(args[1]) > layer.window_size else 0
    return args, kwargs | {"always_partition": True}


class TransformersBackbone(nn.Module):
    """Maps images [N, C, H, W] of any size to features [N, D], by calling the library's `model`.

    The features are its `pooler_output` or, without a pooler, its class token or its mean token. `state_dict` has the
    keys of the library's checkpoint files, whereas `named_parameters` has those of the installed release's modules.

    Args:
        model: A vision model without a head. It is modified in place.
        processor_config: The config of its image processor.
    """

    def __init__(self, model: Any, processor_config: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.processor_config = processor_config
        self.pretrained_cfg = make_pretrained_cfg(processor_config) | {"architecture": model.config.model_type}
        self.has_class_token = any(name.endswith(("cls_token", "class_embedding")) for name in model.state_dict())
        accepts_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.forward_options: dict[str, Any] = {"interpolate_pos_encoding": True} if accepts_any_size else {}
        self.is_mae = model.config.model_type == "vit_mae"
        if self.is_mae:
            model.config.mask_ratio = 0.0
        if has_pooler_head(model.config):
            model.pooler = None
        for module in model.modules():
            if isinstance(mask_token := getattr(module, "mask_token", None), nn.Parameter):  # never gets a gradient
                del module.mask_token
                module.register_buffer("mask_token", mask_token.detach())
            if hasattr(module, "set_shift_and_window_size"):
                module.configured_shift_size = module.shift_size
                module.register_forward_pre_hook(_pad_to_window_size, with_kwargs=True)
        self.checkpoint_keys = map_checkpoint_keys(model)
        self.register_state_dict_post_hook(_convert_to_checkpoint_keys)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Restore the model's own keys. A pre-hook would fail on a `clone_module_tree` that outlives its original."""
        for checkpoint_key, model_keys in self.checkpoint_keys.items():
            if (tensor := state_dict.pop(prefix + checkpoint_key, None)) is not None:
                tensors = tensor.chunk(len(model_keys)) if len(model_keys) > 1 else [tensor]
                state_dict.update(zip((f"{prefix}model.{key}" for key in model_keys), tensors, strict=True))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _get_grid_shape(self, images: Tensor) -> tuple[int, int]:
        patch_size = self.model.config.patch_size
        return images.shape[2] // patch_size, images.shape[3] // patch_size

    def run_model(self, images: Tensor, **options: Any) -> Any:
        if self.is_mae:  # it sorts the patches by `noise`, which is random by default
            row_count, column_count = self._get_grid_shape(images)
            options["noise"] = torch.arange(row_count * column_count, device=images.device).expand(images.shape[0], -1)
        return self.model(images, return_dict=True, **self.forward_options, **options)

    def pool_outputs(self, outputs: Any) -> Tensor:
        if outputs.get("pooler_output") is not None:
            return outputs.pooler_output.flatten(1)
        hidden_state = outputs.last_hidden_state
        if hidden_state.ndim == 4:
            return hidden_state.mean((2, 3))
        return hidden_state[:, 0] if self.has_class_token else hidden_state.mean(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.pool_outputs(self.run_model(images))

    @property
    def is_hierarchical(self) -> bool:
        config = self.model.config
        return hasattr(config, "depths") or hasattr(config, "hidden_sizes") or not hasattr(config, "patch_size")

    def extract_features(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the pooled features, and as [N, C, H, W] either a ViT's patch tokens or the output of each stage."""
        config = self.model.config
        if not self.is_hierarchical:
            outputs = self.run_model(images)
            row_count, column_count = self._get_grid_shape(images)
            tokens = outputs.last_hidden_state[:, -row_count * column_count :]
            return self.pool_outputs(outputs), [tokens.transpose(1, 2).unflatten(2, (row_count, column_count))]
        swin_options = {"output_hidden_states_before_downsampling": True} if config.model_type == "swin" else {}
        outputs = self.run_model(images, output_hidden_states=True, **swin_options)
        stages = {state.shape[1:]: state for state in outputs.get("reshaped_hidden_states") or outputs.hidden_states}
        return self.pool_outputs(outputs), list(stages.values())

    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:
        """Return a function from a parameter's name to its depth: 0 for the stem, then one index for each block."""
        blocks: list[str] = []
        for name, module in self.named_modules():
            is_block = name.rpartition(".")[2].isdigit() and type(module).__name__.endswith(("Layer", "Block"))
            if is_block and not name.startswith(tuple(blocks)):
                blocks.append(f"{name}.")
        depths, block_count = {}, 0
        for name, parameter in self.named_parameters():
            if depth := next((index for index, block in enumerate(blocks, 1) if name.startswith(block)), 0):
                block_count = depth
            elif block_count:  # a downsampling layer joins the next block, and an attention pooler the last one
                depth = min(block_count + 1, len(blocks) + (parameter.ndim < 2))
            depths[name] = depth
        return depths.__getitem__

    def no_weight_decay(self) -> set[str]:
        return set(TOKEN_PATTERNS)

    def set_grad_checkpointing(self) -> None:
        assert self.model.supports_gradient_checkpointing, f"{type(self.model).__name__} has no gradient checkpointing"
        self.model.activation_checkpointing_enable()
