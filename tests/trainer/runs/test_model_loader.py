"""Every kind of model name works behind every option that takes a model."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from timm.layers import resample_abs_pos_embed
from timm.models._hub import save_for_hf
from torchvision.transforms.v2 import functional as TF

import fastssl
from fastssl import UsageError, cli
from fastssl.config.backbone_spec import BackboneSpec
from fastssl.inference.encoders import load_encoder
from fastssl.runs.arguments import TrainArguments, resolve_config
from fastssl.runs.initialization import apply_pretrained_size
from fastssl.runs.model_loader import open_model
from fastssl.runs.run_directory import RunDirectory
from support.helpers import fail_at_step
from support.images import encode_image, encode_tiff, make_smooth_image, write_files

IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SMALL_VIT = {"img_size": 32, "depth": 2, "embed_dim": 24, "num_heads": 2, "global_pool": "avg"}


@pytest.fixture
def train(tiny):
    options = tiny | {"backbone": None, "max_steps": 1, "blend": [1], "dense_weight": None}
    return lambda **overrides: RunDirectory(fastssl.train(**options | overrides))


@pytest.fixture
def vit_directory():
    """A timm directory whose `model_args` change the architecture."""
    config = {"input_size": (3, 32, 32), "mean": (0.1, 0.2, 0.3)}
    model = timm.create_model("vit_tiny_patch16_224", pretrained_cfg_overlay=config, **SMALL_VIT)
    save_for_hf(model, "vit", model_args=SMALL_VIT, safe_serialization=True)
    return model.eval()


@pytest.fixture(scope="module")
def moco_checkpoint(tmp_path_factory):
    """A torchvision ResNet-18 as MoCo saves it, and that network without its classifier."""
    model = torchvision.models.resnet18().eval()
    path = tmp_path_factory.mktemp("moco") / "checkpoint_0199.pth.tar"
    state = {f"module.encoder_q.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"epoch": 200, "arch": "resnet18", "state_dict": state}, path)
    model.fc = torch.nn.Identity()
    return path, model


def resolve_options(**options):
    return resolve_config(TrainArguments.parse(None, None, options), "cuda")


@pytest.mark.parametrize(
    "options",
    [
        {"init": "local-dir:vit"},
        {"init": "vit"},
        {"init": "vit/model.safetensors"},
        {"backbone": "local-dir:vit"},
        {"backbone": "local-dir:vit", "init": "pretrained"},
        {"backbone": "vit_tiny_patch16_224", "init": "local-dir:vit"},
    ],
    ids=str,
)
def test_a_model_directory_gives_its_architecture_weights_and_input(vit_directory, make_trainer, options):
    config = resolve_options(**options)
    assert (config.model.backbone, config.views.size) == ("vit_tiny_patch16_224", 32)
    trainer = make_trainer(**config.to_options(include={"backbone", "init", "size"}))
    assert (trainer.spec.mean, trainer.spec.backbone.arguments["depth"]) == ((0.1, 0.2, 0.3), 2)
    images = torch.randn(2, 3, 32, 32)
    expected = vit_directory.forward_head(vit_directory.forward_features(images), pre_logits=True)
    torch.testing.assert_close(trainer.backbone.eval()(images), expected)


def test_a_timm_name_as_init_selects_its_architecture_and_recipe():
    options = resolve_options(init="dinov2").to_options(exclude={"init"})
    assert options == resolve_options(backbone="dinov2", init="pretrained").to_options(exclude={"init"})


def test_a_directory_named_like_an_architecture_does_not_change_backbone(finished_run):
    shutil.copytree(finished_run, "resnet18")
    assert resolve_options(backbone="resnet18").model.init is None
    assert resolve_options(backbone="./resnet18").model.backbone == "convnet"


def test_backbone_gives_the_architecture_and_init_the_weights(vit_directory, make_trainer):
    state = {name: tensor + 1 for name, tensor in vit_directory.state_dict().items()}
    save_file(state, "other.safetensors")
    backbone = make_trainer(backbone="local-dir:vit", init="other.safetensors", size=32).backbone
    torch.testing.assert_close(backbone.pos_embed.data, state["pos_embed"])


def test_the_input_of_a_backbone_model_applies_to_a_file_that_records_none(vit_directory, make_trainer):
    save_file(vit_directory.state_dict(), "other.safetensors")
    spec = make_trainer(backbone="local-dir:vit", init="other.safetensors").spec
    preprocessing = load_encoder("other.safetensors", "local-dir:vit").preprocessing
    assert (spec.image_size, spec.mean) == preprocessing[:2] == (32, (0.1, 0.2, 0.3))


def test_backbone_overrides_the_config_of_init(vit_directory, make_trainer):
    save_for_hf(vit_directory, "one-head", model_args=SMALL_VIT | {"num_heads": 1, "act_layer": "relu"})
    backbone = make_trainer(backbone="local-dir:vit", init="local-dir:one-head", size=32).backbone.eval()
    vit_directory.reset_classifier(0)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(backbone(images), vit_directory(images))


def test_a_path_object_is_never_an_architecture(vit_directory):
    Path("vit").rename("resnet18")
    for name in ("backbone", "init"):
        assert resolve_options(**{name: Path("resnet18")}).model.backbone == "vit_tiny_patch16_224"


def test_max_size_limits_the_size_of_a_model_directory(local_models):
    assert apply_pretrained_size(resolve_options(init=local_models["test_vit"], max_size=96)).views.size == 96


def test_a_named_architecture_takes_the_pooling_and_the_size_of_the_file():
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, global_pool="avg", img_size=32).eval()
    save_file(model.state_dict(), "tuned.safetensors")
    encoder, images = load_encoder("tuned.safetensors", "deit_tiny_patch16_224"), torch.randn(2, 3, 32, 32)
    assert (encoder.spec.name, encoder.preprocessing.size) == ("deit_tiny_patch16_224", 32)
    torch.testing.assert_close(encoder.backbone(images), model(images))


@pytest.mark.parametrize(("file_name", "backbone"), [("hrnet_w18_small.pth", None), ("a.pth", "hrnet_w18_small")])
def test_only_a_resnet_has_a_small_stem(file_name, backbone):
    with torch.device("meta"):
        state = timm.create_model("hrnet_w18_small", num_classes=0).state_dict()
    torch.save({name: torch.zeros(()).expand(tensor.shape) for name, tensor in state.items()}, file_name)
    assert open_model(file_name).get_architecture(backbone) == BackboneSpec(name="hrnet_w18_small")


def test_cached_embeddings_depend_on_the_architecture_arguments(vit_directory):
    write_files(Path("images"), {"0.png": encode_image(make_smooth_image(0, (32, 32)))})
    first = np.load(fastssl.embed("vit", "images", "first.npz"))["embeddings"]
    Path("vit/config.json").write_text(Path("vit/config.json").read_text().replace('"avg"', '"max"'))
    assert not np.allclose(np.load(fastssl.embed("vit", "images", "second.npz"))["embeddings"], first)


def test_a_foreign_preprocessing_key_is_ignored(vit_directory):
    config = json.loads(Path("vit/config.json").read_text())
    Path("vit/config.json").write_text(json.dumps(config | {"preprocessing": "resize"}))
    assert open_model("vit").metadata.size == 32


def test_the_model_card_of_a_file_has_no_path_and_not_the_license_of_timm(moco_checkpoint):
    fastssl.export(moco_checkpoint[0], "exported/")
    for name in ("README.md", "config.json"):
        assert not re.search(f"license|{moco_checkpoint[0].parent}", Path("exported", name).read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "vit"},
        {"backbone": "vit", "init": "other.safetensors"},
        {"backbone": "convnet", "teacher": "./vit", "hidden": None, "projection": None, "blend": None},
    ],
    ids=str,
)
def test_a_run_resumes_with_its_first_command_after_the_model_is_deleted(vit_directory, train, options):
    save_file(vit_directory.state_dict(), "other.safetensors")
    options = options | {"max_steps": 4, "out": "run"}
    with fail_at_step(2):
        train(**options)
    shutil.rmtree("vit")
    assert train(**options).is_finished


def test_a_vit_run_continues_at_another_size(vit_directory, train):
    first = train(init="vit")
    second = train(init=first.path, size=48)
    expected = resample_abs_pos_embed(load_file(first.weights_path)["pos_embed"], [3, 3])
    torch.testing.assert_close(load_file(second.initial_weights_path)["pos_embed"], expected)


def test_a_file_with_a_518_px_position_embedding_runs_at_224_px():
    state = timm.create_model("vit_small_patch14_dinov2").state_dict()
    torch.save(state | {"mask_token": torch.zeros(1, 384)}, "dinov2_vits14_pretrain.pth")
    encoder = load_encoder("dinov2_vits14_pretrain.pth")
    assert encoder.preprocessing[:3] == (224, *IMAGENET_STATISTICS)
    torch.testing.assert_close(encoder.backbone.pos_embed.data, resample_abs_pos_embed(state["pos_embed"], [16, 16]))


def test_embed_of_a_file_equals_the_source_model(moco_checkpoint):
    path, model = moco_checkpoint
    write_files(Path("images"), {"0.png": encode_image(make_smooth_image(0, (64, 64)))})
    cli.main(["embed", str(path), "images", "--size", "64", "--out", "features.npz"])
    image = TF.normalize(TF.pil_to_tensor(Image.open("images/0.png")) / 255, *IMAGENET_STATISTICS)
    np.testing.assert_allclose(np.load("features.npz")["embeddings"], model(image[None]).detach(), atol=1e-4)


@pytest.mark.parametrize("backbone", [None, "resnet18", "module"])
def test_load_backbone_takes_a_file(moco_checkpoint, backbone):
    path, model = moco_checkpoint
    if backbone == "module":
        backbone = torchvision.models.resnet18()
        backbone.fc = torch.nn.Identity()
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(fastssl.load_backbone(path, backbone)(images), model(images))


@pytest.mark.slow
def test_a_file_is_a_teacher_and_an_init_and_is_evaluated(moco_checkpoint, train, tiny_data):
    path, model = moco_checkpoint
    run = train(init=path, teacher=path, teacher_size=32, size=32, hidden=None, projection=None)
    torch.testing.assert_close(load_file(run.initial_weights_path), model.state_dict())
    teacher_scores = fastssl.eval(run.path)["teachers"][str(path)]
    assert teacher_scores["knn"] == fastssl.eval(path, tiny_data, size=32)["knn"]
    assert path.name in fastssl.report(path, data=tiny_data, size=32).read_text()


@pytest.fixture(scope="module")
def two_band_run(tiny_without_rotation, tmp_path_factory):
    """A run on bands 5 and 2 of 16-bit images, and the directory of those."""
    directory = tmp_path_factory.mktemp("two-bands")
    images = np.random.default_rng(0).integers(1000, 3000, (8, 5, 16, 16), dtype=np.uint16)
    arguments = {"photometric": "minisblack", "planarconfig": "separate"}
    files = {f"{index}.tif": encode_tiff(image, **arguments) for index, image in enumerate(images)}
    write_files(data := directory / "images", files)
    options = {"data": data, "backbone": "test_resnet", "stem": "stock", "bands": [5, 2], "max_steps": 1}
    return RunDirectory(fastssl.train(**tiny_without_rotation | options, out=directory / "run")), data


@pytest.mark.parametrize("name", ["copy.safetensors", "export.pt", "export.safetensors", "export/"])
def test_an_export_of_a_run_reads_images_as_the_run_does(two_band_run, name):
    run, data = two_band_run
    shutil.copy(run.weights_path, name) if name.startswith("copy") else fastssl.export(run.path, name)
    actual, expected = (np.load(fastssl.embed(model, data, "out.npz"))["embeddings"] for model in (name, run.path))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_a_module_takes_the_channels_and_statistics_of_a_file(two_band_run):
    run, module = two_band_run[0], timm.create_model("test_resnet", num_classes=0, in_chans=2)
    assert fastssl.load_backbone(run.weights_path, module).pretrained_cfg["mean"] == run.load_spec().mean


@pytest.mark.parametrize("option", ["init", "teacher"])
def test_a_file_of_other_bands_is_rejected(two_band_run, train, option):
    run, data = two_band_run
    with pytest.raises(UsageError, match="trained on --bands 5 2, and the data has 1 2"):
        train(data=data, bands=[1, 2], hidden=None, projection=None, blend=None, **{option: run.weights_path})


def test_an_export_of_a_pretrained_model_keeps_its_preprocessing(local_models):
    fastssl.export(local_models["test_resnet"], "export.pt")
    assert load_encoder("export.pt").compute_hash() == load_encoder(local_models["test_resnet"]).compute_hash()


@pytest.mark.parametrize("arguments", [{"checkpoint_path": "other.pth"}, {"x=print()#": 1}])
def test_metadata_cannot_pass_loading_arguments_or_code(vit_directory, arguments):
    config = json.loads(Path("vit/config.json").read_text())
    Path("vit/config.json").write_text(json.dumps(config | {"model_args": arguments}))
    with pytest.raises(UsageError, match="cannot load"):
        load_encoder("vit")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embed missing.pth DATA --out a.npz", "missing.pth is not a run, a checkpoint file .* does not exist$"),
        ("embed facebook/dinov2-small DATA --out a.npz", "pass hf-hub:facebook/dinov2-small"),
        ("embed ./empty DATA --out a.npz", "has no run.json or config.json"),
        ("embed truncated.pth DATA --out a.npz", "truncated.pth"),
        ("train --data DATA --init truncated.pth", "truncated.pth"),
        ("train --data DATA --teacher truncated.pth", "truncated.pth"),
        ("train --data DATA --init FILE --backbone resnet50", "does not fit resnet50.*resnet18"),
        ("eval FILE --data DATA --backbone resnet34", "does not fit resnet34.*resnet18"),
        ("eval FILE --data DATA --backbone resnet18.a9", "timm has no model 'resnet18.a9'"),
        ("eval RUN --backbone resnet34", "applies to checkpoint files"),
    ],
)
def test_an_invalid_model_gets_one_line(moco_checkpoint, finished_run, tiny_data, capsys, line, message):
    Path("empty").mkdir()
    Path("truncated.pth").write_bytes(moco_checkpoint[0].read_bytes()[:100_000])
    paths = {"DATA": tiny_data, "FILE": moco_checkpoint[0], "RUN": finished_run}
    with pytest.raises(SystemExit, match="2"):
        cli.main([str(paths.get(word, word)) for word in line.split()])
    (error,) = capsys.readouterr().err.splitlines()
    assert re.search(message, error)
