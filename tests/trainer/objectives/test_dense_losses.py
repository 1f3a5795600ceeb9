"""The values of the dense losses, and when they are active. test_dense_targets.py covers their geometry."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastssl
from fastssl.config.recipes import RECIPE_NAMES, load_recipe
from fastssl.models.dense_features import DenseBackbone
from fastssl.objectives import correspondence
from fastssl.objectives.base import EMA_TEACHERS, GLOBAL, WARPED
from fastssl.objectives.dense_distillation import sample_targets
from fastssl.objectives.registry import select_loss_terms
from fastssl.runs.run_directory import RunDirectory
from support.helpers import assert_same_weights, fail_at_step, read_metrics, run_steps


def run_forward(trainer, step_index=0):
    step = trainer.step_runner
    step.copy_inputs(step_index, next(trainer.iter_batches(0, 1)))
    images, augmentation = step.transform.render(step.pixels)
    return images, step.forward(images, augmentation)


def apply_head(head, feature_map):
    """Map one view's [N, C, H, W] to unit vectors [N, positions, D]."""
    weight = head.network[1].weight[..., None, None]
    return F.normalize(F.conv2d(F.batch_norm(feature_map, None, None, training=True), weight)).flatten(2).mT


@pytest.mark.parametrize("recipe", [name for name in RECIPE_NAMES if name != "finetune"])
@pytest.mark.parametrize("geo", ["affine", "homography"])
def test_a_warp_adds_the_correspondence_loss_except_in_the_papers_recipes(recipe, geo):
    assert ("correspondence" in select_loss_terms(load_recipe(recipe, geo=geo))) != recipe.endswith("-paper")
    assert "correspondence" not in select_loss_terms(load_recipe(recipe, geo=geo, dense_weight=0))
    assert "correspondence" not in select_loss_terms(load_recipe(recipe))


@pytest.mark.parametrize(
    "options", [{"branches": 2, "geo_modules": 2}, {"method": "simclr"}, {"mix": "cutmix"}], ids=str
)
def test_correspondence_loss_is_the_cross_entropy_of_each_matched_position(make_trainer, device, monkeypatch, options):
    monkeypatch.setattr(correspondence, "NEGATIVE_IMAGE_COUNT", 4)
    trainer = make_trainer(device, geo="homography", dense_weight=3, **options)
    term, (_, outputs) = trainer.objective.terms["correspondence"], run_forward(trainer)
    teacher = outputs.teachers.get(EMA_TEACHERS)
    key_maps = teacher.feature_map if teacher else outputs.get_feature_map(GLOBAL).detach()
    query_maps = torch.cat([outputs.get_feature_map(GLOBAL), outputs.get_feature_map(WARPED)])
    terms = []
    for query_map, key_index, weights in zip(
        query_maps, *correspondence.find_correspondences(outputs, len(key_maps)), strict=True
    ):
        queries, keys = apply_head(term.head, query_map), apply_head(term.head, key_maps[key_index]).detach()
        for image in range(8):
            negatives = [keys[other, 4 * other] for other in range(4) if other != image]
            logits = queries[image] @ torch.cat([keys[image], torch.stack(negatives)]).T / 0.3
            terms.append(F.cross_entropy(logits, F.pad(weights[image], (0, len(negatives)))))
    expected, actual = 5 * torch.stack(terms).mean(), term(outputs)["correspondence"]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    parameters = [*term.parameters(), *trainer.backbone.parameters()]
    grads, expected_grads = (
        torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, parameters, retain_graph=True)])
        for loss in (actual, expected)
    )
    assert (grads - expected_grads).norm() < 1e-3 * expected_grads.norm()
    assert trainer.objective.terms["correspondence"].loss_weights["correspondence"] == 3


@pytest.mark.parametrize("pairing", ["all", "rotate"])
def test_the_keys_are_the_feature_maps_of_the_ema_teachers(make_trainer, pairing):
    trainer = make_trainer(branches=2, geo="affine", pairing=pairing)
    teachers = trainer.objective.teachers[EMA_TEACHERS]
    teachers.ema.averages.mul_(1 + 0.3 * torch.randn_like(teachers.ema.averages))
    images, outputs = run_forward(trainer, step_index=1)
    network, maps = DenseBackbone(trainer.backbone), []
    for state in teachers.state_dict():
        weights = {name.replace(".network", ""): value for name, value in state.items() if name.startswith("backbone")}
        maps.append([torch.func.functional_call(network, weights, view).feature_map for view in images[GLOBAL]])
    maps = torch.stack([torch.stack(views) for views in maps])
    expected = maps.mean(0) if pairing == "all" else maps[[1, 0, 1], [0, 1, 2]]
    torch.testing.assert_close(outputs.teachers[EMA_TEACHERS].feature_map, expected, atol=1e-4, rtol=1e-4)


def test_a_large_feature_map_is_pooled_before_matching(make_trainer):
    trainer = make_trainer(geo="affine", size=72, batch_size=2)
    _, outputs = run_forward(trainer)
    assert outputs.get_feature_map(GLOBAL).shape[3:] == (18, 18)
    assert correspondence.find_correspondences(outputs, 2)[1].shape == (3, 2, 256, 256)
    assert trainer.objective(outputs)["correspondence_loss"].isfinite()


@pytest.mark.parametrize(
    "options", [{"mix": "cutmix", "geo": "affine", "turn_weight": 1}, {"backbone": "test_vit", "size": 48}], ids=str
)
def test_dense_distillation_compares_every_view_with_its_own_images_grid(make_trainer, device, finished_run, options):
    trainer = make_trainer(device, teacher=finished_run, validation=7, **options)
    _, outputs = run_forward(trainer)
    rows = trainer.splits.train.indices[next(trainer.sampler.iter_epochs(0, 1))[0]]
    grids = torch.tensor(trainer.teacher_features[0].get_grids()[rows], device=device).float().movedim(-1, 1)
    head, distances = trainer.objective.terms["dense_distillation"].heads["teacher1"], []
    for group in outputs.student:
        for feature_map, targets in zip(
            outputs.get_feature_map(group), sample_targets(grids, outputs, group), strict=True
        ):
            targets = targets.flatten(1, 2)
            centered = (feature_map - feature_map.mean((0, 2, 3), keepdim=True)).flatten(2).mT
            similarities = F.cosine_similarity(centered @ head.network.weight.T, targets, dim=-1)
            distances.append((targets.norm(dim=-1) * (2 - 2 * similarities)).mean())
    assert len(distances) == (5 if "geo" in options else 2)
    torch.testing.assert_close(trainer.objective(outputs)["teacher1_dense_loss"], torch.stack(distances).mean())


def test_backbones_without_a_complete_feature_map_train_without_dense_losses(tiny_without_projector, finished_run):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 14 * 14, 8))
    options = tiny_without_projector | {"teacher": finished_run, "geo": "affine", "max_steps": 1}
    for backbone in ({"backbone": module}, {"backbone": "test_vit", "size": 32, "patch_drop": 0.5}):
        run = fastssl.train(**options | backbone)
        assert {name for name in read_metrics(run)[0] if name.endswith("_loss")} == {"teacher1_loss", "geo_loss"}
        assert RunDirectory(run).load_spec().config.dense.dense_weight == 0
        assert fastssl.train(**options | backbone, out=run) == run
    complete_options = RunDirectory(run).load_spec().config.to_options() | {"dense_weight": 1}
    assert fastssl.train(**complete_options, out=run) == run


def test_a_single_global_view_is_not_matched_with_itself(make_trainer):
    _, outputs = run_forward(make_trainer(geo="affine", mix="cutmix"))
    _, (global_weights, warped_weights) = correspondence.find_correspondences(outputs, key_view_count=1)
    assert warped_weights.any() and not global_weights.any()


def test_a_run_with_both_dense_losses_resumes_exactly_from_a_recomputed_cache(tiny, finished_run):
    options = tiny | {"teacher": finished_run, "branches": 1, "geo": "affine", "max_steps": 5, "checkpoint_every": 2}
    uninterrupted = fastssl.train(**options)
    assert {"teacher1_dense_loss", "correspondence_loss"} <= read_metrics(uninterrupted)[-1].keys()
    with fail_at_step(3):
        fastssl.train(**options, out="interrupted")
    fastssl.cache([entry.name for entry in fastssl.cache()])
    assert_same_weights(fastssl.train(out="interrupted"), uninterrupted)


@pytest.mark.slow
def test_both_dense_losses_fall_during_training(make_trainer, finished_run):
    trainer = make_trainer(teacher=finished_run, geo="affine", max_steps=100, teacher_hidden=32)
    before = trainer.objective(run_forward(trainer)[1])
    run_steps(trainer, 0, 100)
    after = trainer.objective(run_forward(trainer)[1])
    assert all(after[name] < 0.85 * before[name] for name in ("teacher1_dense_loss", "correspondence_loss"))
