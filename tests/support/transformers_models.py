"""Tiny models of transformers with random weights, saved by the library itself."""

import torch

VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
VIT_WITH_MLP = VIT | {"intermediate_size": 24}
STAGES = {"hidden_sizes": [8, 16, 24], "depths": [1, 2, 1]}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
TWO_TOWERS = {"vision_config": VIT_WITH_MLP, "text_config": TEXT | {"bos_token_id": 0, "eos_token_id": 1}}
DECODER = {"decoder_hidden_size": 8, "decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 1}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4, "image_size": 32}
# The class that writes each checkpoint, and the arguments of its config.
MODELS = {
    "dinov2": ("Dinov2Model", VIT),
    "dinov2_swiglu": ("Dinov2ForImageClassification", VIT | {"use_swiglu_ffn": True}),
    "dinov2_registers": ("Dinov2WithRegistersModel", VIT),
    "dinov3": ("DINOv3ViTModel", VIT_WITH_MLP | {"num_register_tokens": 2}),
    "vit": ("ViTForImageClassification", VIT_WITH_MLP),
    "mae": ("ViTMAEForPreTraining", VIT_WITH_MLP | DECODER),
    "deit": ("DeiTModel", VIT_WITH_MLP),
    "beit": ("BeitForImageClassification", VIT_WITH_MLP | {"use_relative_position_bias": True}),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8, "layer_type": "basic"}),
    "convnext": ("ConvNextForImageClassification", STAGES | {"num_stages": 3}),
    "swin": ("SwinForImageClassification", SWIN),
    "clip": ("CLIPModel", TWO_TOWERS),
    "siglip": ("SiglipModel", TWO_TOWERS),
}
MEAN, STD = (0.2, 0.4, 0.6), (0.3, 0.2, 0.1)


def create_model(name, **config_options):
    """Every parameter is perturbed, so that none equals its initial value, which a loader could leave unnoticed."""
    import transformers

    class_name, options = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**options | config_options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_model(name, directory, **config_options):
    import transformers

    model = create_model(name, **config_options)
    model.save_pretrained(directory)
    sizes = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessor(**sizes, image_mean=MEAN, image_std=STD).save_pretrained(directory)
    return model


def compute_library_features(model, images, **options):
    """Return the class token of ViT, DeiT and an unmasked MAE, and the pooled output of other models."""
    is_encoder = "For" not in type(model).__name__
    encoder = getattr(model, "vision_model", model) if is_encoder else model.base_model
    if encoder.config.model_type == "vit_mae":
        encoder.config.mask_ratio = 0.0
    with torch.no_grad():
        outputs = encoder(images, **options)
    uses_class_token = encoder.config.model_type in ("vit", "deit", "vit_mae")
    return outputs.last_hidden_state[:, 0] if uses_class_token else outputs.pooler_output.flatten(1)
