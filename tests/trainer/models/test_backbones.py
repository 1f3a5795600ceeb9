import pytest
import torch

import fastssl
from fastssl.runs.run_directory import RunDirectory
from support.helpers import run_steps


@pytest.mark.parametrize(
    ("backbone", "size", "rounded_size"),
    [
        ("vit_tiny_patch16_224", 28, 32),
        pytest.param("vit_tiny_patch16_224", 20, 16, marks=pytest.mark.slow),
        pytest.param("pit_ti_224", 29, 32, marks=pytest.mark.slow),
        ("test_convnext", 35, 36),
        ("resnet10t", 27, 27),
        ("convnet", 11, 11),
    ],
)
def test_every_pixel_of_a_view_can_change_the_features(make_trainer, capsys, backbone, size, rounded_size):
    trainer = make_trainer(backbone=backbone, size=size)
    assert trainer.config.views.size == rounded_size
    assert (f"rounded from {size} to {rounded_size} px" in capsys.readouterr().err) == (size != rounded_size)
    views = torch.randn(2, 8, 3, rounded_size, rounded_size, requires_grad=True)
    features = trainer.objective.student({"global": views})["global"].features
    (features * torch.randn_like(features)).sum().backward()
    assert views.grad.abs().sum((0, 1, 2)).all()


@pytest.mark.parametrize(
    ("backbone", "expected_sizes"),
    [
        ("test_vit", [16, 32, 48, 64]),
        pytest.param("swin_tiny_patch4_window7_224", [16, 32, 44, 64], marks=pytest.mark.slow),
    ],
)
def test_a_transformer_takes_views_of_several_sizes(make_trainer, backbone, expected_sizes):
    trainer = make_trainer(backbone=backbone, size=64, scales=[0.25, 0.5, 0.65, 1], max_steps=4, batch_size=4)
    sizes = []
    trainer.objective.student.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0]["global"].shape[-1]))
    assert torch.tensor(run_steps(trainer, 0, 4)).isfinite().all()
    assert sizes == expected_sizes


@pytest.mark.slow
def test_a_vit_trains_by_dino_with_the_fast_recipe_and_exports(tiny):
    options = tiny | {"backbone": "test_vit", "size": 48, "max_steps": 8, "method": "dino", "prototypes": 24}
    run = fastssl.train("fast", **options)
    scope = {}
    exec(fastssl.export(run, "vit.safetensors"), scope)
    images = torch.randn(2, 3, 48, 48)
    torch.testing.assert_close(scope["model"](images), fastssl.load_backbone(run)(images))
    assert RunDirectory(run).load_spec().backbone.arguments["img_size"] == 48


def test_convnet6_trains_its_last_block_and_pools_five_blocks(make_trainer):
    trainer = make_trainer(backbone="convnet6")
    feature_maps = []
    for layer in trainer.backbone.trunk[1:6]:
        layer.register_forward_hook(lambda _, inputs, output: feature_maps.append(output.flatten(2)))
    features = trainer.backbone.eval()(torch.randn(3, 3, 16, 16))
    expected = [
        part
        for feature_map in feature_maps
        for part in (feature_map.mean(2), feature_map.norm(dim=2) / feature_map.shape[2] ** 0.5)
    ]
    torch.testing.assert_close(features, torch.cat(expected, 1))
    assert features.shape == (3, 1792) and trainer.train_step(0, trainer.iter_batches(0, 1)).features.shape == (8, 256)


def test_convnet6r_pools_the_top_the_bottom_and_the_center(make_trainer):
    backbone = make_trainer(backbone="convnet6r").backbone.eval()
    assert backbone(torch.randn(2, 3, 16, 24)).shape == (2, 2688)
    feature_map = torch.zeros(1, 4, 9, 7)
    feature_map[0, 0, 0], feature_map[0, 1, -1], feature_map[0, 2, 4, 3], feature_map[0, 3] = 1, 1, 1, 5
    pooled = backbone.pool_feature_map(feature_map).view(3, 4)
    assert pooled[:, :3].argmax(0).tolist() == [0, 1, 2]
    torch.testing.assert_close(pooled[:, 3], torch.full((3,), 5.0))
    torch.testing.assert_close(backbone.pool_feature_map(feature_map.flip(3)).view(3, 4), pooled)
