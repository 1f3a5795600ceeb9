"""Each layout gives the features of the source library's model, and that model loads the exported file strictly."""

import argparse
import copy

import pytest
import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN
from timm.layers import SwiGLUPacked
from torch import nn

import fastssl
from fastssl.models import checkpoints
from fastssl.runs.run_directory import RunDirectory

TORCHVISION_MODELS = {  # the timm name, and the classifier
    "resnext50_32x4d": ("resnext50_32x4d", "fc"),
    "convnext_tiny": ("convnext_tiny", "classifier.2"),
    "swin_t": ("swin_tiny_patch4_window7_224", "head"),
    "densenet121": ("densenet121", "classifier"),
    "regnet_y_400mf": ("regnety_004", "fc"),
    "efficientnet_b0": ("efficientnet_b0", "classifier"),
    "mobilenet_v2": ("mobilenetv2_100", "classifier"),
}


def build_vit(name="vit_tiny_patch16_224", **arguments):
    return timm.create_model(name, **{"num_classes": 0, "img_size": 32, "depth": 2} | arguments)


def wrap_modules(**modules):
    return nn.ModuleDict(modules)


def remove_classifier(model, name):
    """Return a function that runs `model` without the submodule `name`."""

    def compute_features(images):
        with model.get_submodule(name).register_forward_hook(lambda module, inputs, output: inputs[0]):
            return model(images)

    return compute_features


@pytest.mark.slow
@pytest.mark.parametrize("name", TORCHVISION_MODELS)
def test_torchvision_model(name, save_file, check_round_trip, randomize):
    expected_name, classifier = TORCHVISION_MODELS[name]
    model = torchvision.models.get_model(name, num_classes=3)
    if name != "swin_t":  # without realistic statistics, the features barely depend on the images
        for module in model.modules():
            module.momentum = 1
        model(torch.randn(4, 3, 64, 64))
    path = save_file(randomize(model).state_dict())
    size = 224 if name == "swin_t" else 32
    spec = check_round_trip(path, remove_classifier(model, classifier), model.load_state_dict, size)
    assert spec.name == expected_name


def test_torchvision_vit_from_the_reference_script_uses_the_average(save_file, check_round_trip, randomize):
    model = torchvision.models.VisionTransformer(32, 16, num_layers=2, num_heads=3, hidden_dim=192, mlp_dim=768)
    average = randomize(torch.optim.swa_utils.AveragedModel(model))
    path = save_file({"model": model.state_dict(), "model_ema": average.state_dict(), "args": argparse.Namespace()})

    def load_content(content):
        model.load_state_dict(content["model"])
        average.load_state_dict(content["model_ema"])

    check_round_trip(path, remove_classifier(average, "module.heads"), load_content)
    assert checkpoints.read_checkpoint(path).mean == IMAGENET_DEFAULT_MEAN


@pytest.mark.slow
def test_lightning_module_with_a_lightly_sequential_backbone(check_round_trip, randomize, tmp_path):
    import pytorch_lightning
    from lightly.models.modules import MoCoProjectionHead
    from omegaconf import OmegaConf

    class MoCo(pytorch_lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.backbone_momentum = nn.Sequential(*list(torchvision.models.resnet18().children())[:-1])
            self.backbone = randomize(copy.deepcopy(self.backbone_momentum))
            self.projection_head = MoCoProjectionHead(512, 8, 8)

    model = MoCo(OmegaConf.create({"mean": [0.1, 0.2, 0.3], "std": [1, 2, 3], "lr": "${std[0]}"}))
    trainer = pytorch_lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(model)
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    spec = check_round_trip(path, model.backbone, lambda content: model.load_state_dict(content["state_dict"]))
    assert spec.name == "resnet18"
    torch.testing.assert_close(model.backbone_momentum.state_dict(), model.backbone.state_dict())
    checkpoint = checkpoints.read_checkpoint(path)
    assert (checkpoint.mean, checkpoint.std) == ((0.1, 0.2, 0.3), (1, 2, 3))


@pytest.mark.slow
def test_lightly_masked_vit(save_file, check_round_trip, randomize):
    from lightly.models.modules import MaskedVisionTransformerTIMM

    model = randomize(wrap_modules(backbone=MaskedVisionTransformerTIMM(build_vit()), decoder=nn.Linear(192, 8)))
    check_round_trip(save_file(model.state_dict()), model.backbone, model.load_state_dict)


def test_dino_uses_the_teacher_and_exports_to_both_networks(save_file, check_round_trip, randomize, capsys):
    student, teacher = (randomize(wrap_modules(backbone=build_vit(), head=nn.Linear(192, 8))) for _ in range(2))
    wrapper = wrap_modules(module=student)
    content = {"student": wrapper.state_dict(), "teacher": teacher.state_dict(), "epoch": 3}
    content |= {"optimizer": torch.optim.AdamW(student.parameters()).state_dict(), "args": argparse.Namespace()}

    def load_content(content):
        wrapper.load_state_dict(content.pop("student"))
        teacher.load_state_dict(content.pop("teacher"))
        assert content == {"epoch": 3}

    check_round_trip(save_file(content), teacher.backbone, load_content)
    torch.testing.assert_close(student.backbone.state_dict(), teacher.backbone.state_dict())
    log = " ".join(capsys.readouterr().err.split())
    assert "under teacher.backbone of" in log
    assert "into vit_tiny_patch16_224. Not loaded: student, teacher.head" in log
    assert "Not copied: optimizer, args" in log


class Dinov2(nn.Module):
    """DINOv2's names and token order, with chunked blocks: the registers are inserted after the positions are added."""

    def __init__(self, has_swiglu):
        super().__init__()
        arguments = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU, "mlp_ratio": 16 / 3} if has_swiglu else {}
        vit = build_vit("vit_small_patch16_224", init_values=1, **arguments)
        self.cls_token, self.pos_embed, self.patch_embed = vit.cls_token, vit.pos_embed, vit.patch_embed
        self.register_tokens, self.mask_token = nn.Parameter(torch.zeros(1, 2, 384)), nn.Parameter(torch.zeros(1, 384))
        self.blocks = nn.Sequential(nn.Sequential(vit.blocks[0]), nn.Sequential(nn.Identity(), vit.blocks[1]))
        self.norm = vit.norm
        for block in vit.blocks if has_swiglu else ():
            mlp, block.mlp = block.mlp, nn.Sequential()
            for name, layer in {"w12": mlp.fc1, "gate": SwishGate(), "w3": mlp.fc2}.items():
                block.mlp.add_module(name, layer)

    def forward(self, images):
        tokens = torch.cat([self.cls_token, self.patch_embed(images)], 1) + self.pos_embed
        return self.norm(self.blocks(torch.cat([tokens[:, :1], self.register_tokens, tokens[:, 1:]], 1)))[:, 0]


class SwishGate(nn.Module):
    def forward(self, x):
        gate, value = x.chunk(2, -1)
        return nn.functional.silu(gate) * value


@pytest.mark.parametrize("has_swiglu", [False, True])
def test_dinov2_teacher_with_registers(has_swiglu, save_file, check_round_trip, randomize):
    teacher = randomize(wrap_modules(backbone=Dinov2(has_swiglu), dino_head=nn.Linear(384, 8)))
    path = save_file({"teacher": teacher.state_dict()})
    spec = check_round_trip(path, teacher.backbone, lambda content: teacher.load_state_dict(content["teacher"]))
    assert spec.patch == 16


@pytest.mark.parametrize("global_pool", ["token", "avg"])
def test_mae(global_pool, save_file, check_round_trip, randomize):
    model = build_vit(global_pool=global_pool)
    if global_pool == "token":
        model.mask_token, model.decoder_embed = nn.Parameter(torch.zeros(1, 1, 8)), nn.Linear(192, 8)
    path = save_file({"model": randomize(model).state_dict()})
    check_round_trip(path, model, lambda content: model.load_state_dict(content["model"]))


def test_moco_v3_vit_has_twelve_heads(save_file, check_round_trip, randomize, capsys):
    encoders = {name: randomize(build_vit(num_heads=12)) for name in ("momentum_encoder", "base_encoder")}
    model = wrap_modules(module=wrap_modules(**encoders, predictor=nn.Linear(8, 8)))
    path = save_file({"arch": "vit_small", "state_dict": model.state_dict()}, "checkpoint.pth.tar")
    check_round_trip(path, encoders["base_encoder"], lambda content: model.load_state_dict(content["state_dict"]))
    assert "attention heads" not in capsys.readouterr().err
    checkpoints.load_checkpoint_weights(build_vit(), checkpoints.read_checkpoint(path), "vit")
    assert "implies 12 attention heads, but the backbone has 3" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_solo_learn_cifar_stem(save_file, check_round_trip, randomize):
    resnet = torchvision.models.resnet18()
    resnet.conv1, resnet.maxpool, resnet.fc = nn.Conv2d(3, 64, 3, padding=2, bias=False), nn.Identity(), nn.Identity()
    model = randomize(wrap_modules(backbone=resnet, classifier=nn.Linear(512, 100), projector=nn.Linear(512, 8)))
    path = save_file({"pytorch-lightning_version": "2.1.2", "state_dict": model.state_dict()})
    check_round_trip(path, resnet, lambda content: model.load_state_dict(content["state_dict"]), size=16)
    assert checkpoints.read_checkpoint(path).mean == (0.5071, 0.4865, 0.4409)


def test_timm_training_checkpoint_with_five_channels(check_round_trip, randomize, tmp_path):
    model = timm.create_model("test_efficientnet", in_chans=5, num_classes=0)
    average = randomize(timm.utils.ModelEmaV3(model))
    optimizer, arguments = torch.optim.SGD(model.parameters()), argparse.Namespace(model="test_efficientnet.r160_in1k")
    timm.utils.CheckpointSaver(model, optimizer, arguments, average, checkpoint_dir=tmp_path).save_checkpoint(0)
    path = tmp_path / "last.pth.tar"
    spec = check_round_trip(
        path, average.module, lambda content: average.module.load_state_dict(content["state_dict_ema"]), channel_count=5
    )
    assert (spec.name, spec.bands, checkpoints.read_checkpoint(path).mean) == ("test_efficientnet", 5, ())


def test_original_convnext_names_go_through_the_filter_of_timm(randomize):
    model = randomize(timm.create_model("test_convnext", num_classes=0))
    replacements = {"stem.": "downsample_layers.0.", ".blocks.": ".", "conv_dw": "dwconv", "mlp.fc": "pwconv"}
    replacements |= {f"stages.{index}.downsample.": f"downsample_layers.{index}." for index in (1, 2, 3)}
    state = {name.removeprefix("head."): tensor for name, tensor in model.state_dict().items()}
    for old, new in replacements.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    checkpoint = checkpoints.make_checkpoint("file", {"model": state})
    torch.testing.assert_close(checkpoints.convert_checkpoint(model, checkpoint, "convnext"), model.state_dict())


def test_the_checkpoint_file_of_a_run_gives_its_backbone(finished_run):
    path = RunDirectory(finished_run).checkpoint_path
    checkpoint = checkpoints.read_checkpoint(path)
    state = checkpoints.convert_checkpoint(fastssl.load_backbone(finished_run), checkpoint, "backbone")
    torch.testing.assert_close(state, torch.load(path)["backbone"])
    assert checkpoint.mean == ()
