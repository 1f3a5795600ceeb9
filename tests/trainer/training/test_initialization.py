import shutil

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

import fastssl
from fastssl import UsageError
from fastssl.config.recipes import load_recipe
from fastssl.engine.builder import Resources
from fastssl.runs.run_directory import RunDirectory
from fastssl.training.run_spec import build_base_spec
from fastssl_pipelines.storage.dataset import PreparedDataset
from support.helpers import load_run_weights
from support.images import encode_image, make_smooth_image, write_files

IMAGENET_STATISTICS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def get_statistics(spec):
    return spec.mean, spec.std


@pytest.mark.parametrize(
    ("backbone", "arguments", "tensor_name"),
    [
        ("test_resnet", {"layers": [1, 2, 1, 1]}, "layer2.1.conv1.weight"),
        ("test_vit", {"init_values": 1e-5}, "blocks.0.ls1.gamma"),
        ("test_vit", {"depth": 7}, "blocks.6.norm1.weight"),
    ],
)
def test_init_with_tensors_that_the_backbone_lacks_is_rejected(make_trainer, backbone, arguments, tensor_name):
    torch.save(timm.create_model(backbone, **arguments).state_dict(), "init.pth")
    with pytest.raises(UsageError, match=rf"lacks \d+ of its \d+ tensors \({tensor_name}"):
        make_trainer(backbone=backbone, init="init.pth", size=160)


def test_only_head_tensors_are_skipped_and_they_are_listed(make_trainer, capsys):
    state = timm.create_model("test_resnet").state_dict()
    torch.save(state | {"projector.0.weight": torch.ones(2, 2)}, "init.pth")
    loaded = make_trainer(backbone="test_resnet", init="init.pth").backbone.state_dict()
    assert "Not loaded: fc, projector" in capsys.readouterr().err
    torch.testing.assert_close(loaded, {name: state[name] for name in state.keys() - {"fc.weight", "fc.bias"}})


def test_a_weights_file_gives_the_features_of_the_timm_model(make_trainer, capsys):
    model = timm.create_model("test_resnet", num_classes=0).eval()
    save_file(model.state_dict(), "init.safetensors")
    config = timm.get_pretrained_cfg("test_resnet")
    assert make_trainer(backbone="test_resnet", init="init.safetensors").spec.image_size == 224
    assert "statistics of timm's pretrained test_resnet" in capsys.readouterr().err
    trainer = make_trainer(backbone="test_resnet", init="init.safetensors", size=16)
    assert get_statistics(trainer.spec) == (config.mean, config.std)
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(trainer.backbone.eval()(images), model(images))


def test_a_small_stem_file_gets_the_size_and_statistics_of_the_data(make_trainer):
    from_scratch = make_trainer(backbone="resnet18")
    torch.save(from_scratch.backbone.state_dict(), "init.pth")
    spec = make_trainer(backbone="resnet18", init="init.pth").spec
    assert (spec.image_size, get_statistics(spec)) == (16, get_statistics(from_scratch.spec))


@pytest.fixture
def photo_directory(tmp_path):
    return write_files(
        tmp_path / "photos", {f"{index}.png": encode_image(make_smooth_image(index, (40, 40))) for index in range(8)}
    )


@pytest.mark.parametrize("filename", ["copy.safetensors", "export.safetensors", "export.pt"])
def test_a_file_from_a_run_keeps_the_statistics_of_that_run(make_trainer, finished_run, photo_directory, filename):
    if filename.startswith("copy"):
        shutil.copy(RunDirectory(finished_run).weights_path, filename)
    else:
        fastssl.export(finished_run, filename)
    spec = make_trainer(init=filename, data=str(photo_directory)).spec
    assert get_statistics(spec) == get_statistics(RunDirectory(finished_run).load_spec())


def test_a_file_beside_a_timm_config_gets_its_statistics(make_trainer, local_models):
    path = local_models["test_resnet"].removeprefix("local-dir:") + "/model.safetensors"
    assert get_statistics(make_trainer(backbone="test_resnet", init=path).spec) == ((0.2, 0.4, 0.6), (0.3, 0.2, 0.1))


def test_a_custom_module_gets_the_statistics_of_its_origin(tiny, tiny_data, finished_run, local_models):
    def get_module_statistics(module):
        config = load_recipe(**tiny | {"backbone": "module:Custom"})
        return get_statistics(
            build_base_spec(config, Resources(PreparedDataset(tiny_data), torch.device("cpu")), module)[0]
        )

    timm_model = timm.create_model(local_models["test_resnet"], pretrained=True, num_classes=0)
    assert get_module_statistics(nn.Sequential(timm_model)) == ((0.2, 0.4, 0.6), (0.3, 0.2, 0.1))
    assert get_module_statistics(torchvision.models.shufflenet_v2_x0_5()) == IMAGENET_STATISTICS
    run_statistics = get_statistics(RunDirectory(finished_run).load_spec())
    assert fastssl.load_backbone(finished_run).pretrained_cfg["mean"] == run_statistics[0]
    assert get_module_statistics(nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1))) == run_statistics


@pytest.mark.parametrize(("options", "expected_size"), [({}, 16), ({"size": 24}, 24)])
def test_init_from_a_run_inherits_its_size_and_backbone(tiny, finished_run, photo_directory, options, expected_size):
    options = tiny | options | {"backbone": None, "data": photo_directory, "max_steps": 1, "blend": [0]}
    run = fastssl.train(**options, init=finished_run)
    assert (RunDirectory(run).load_spec().image_size, RunDirectory(run).load_spec().backbone.name) == (
        expected_size,
        "convnet",
    )
    torch.testing.assert_close(load_run_weights(run)["0.0.weight"], load_run_weights(finished_run)["0.0.weight"])
