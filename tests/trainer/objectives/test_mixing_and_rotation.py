import pytest
import torch

from fastssl.config.recipes import load_recipe
from fastssl.objectives.objective import estimate_forward_pass_cost
from fastssl_pipelines.utils.errors import UsageError
from fastssl_pipelines.views.mixing import ViewMixer


def mix_views(kind, batch_size=2000, step=0, sample_offset=0):
    """Mix constant views, each filled with its image's index."""
    views = (
        torch.arange(sample_offset, sample_offset + batch_size).float().view(1, -1, 1, 1, 1).expand(4, -1, 3, 10, 10)
    )
    mixer = ViewMixer(kind, 2, views.device)
    mixer.sample_params(0, step, batch_size, 10, sample_offset)
    return views, *mixer(views)


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_partner_weight_equals_the_partners_fraction_of_the_view(kind):
    views, images, mixing = mix_views(kind)
    partners = views[2:, [position ^ 1 for position in range(2000)]]
    fractions = (images - views[2:]) / (partners - views[2:])
    torch.testing.assert_close(fractions.mean((2, 3, 4)), mixing.partner_weights[2:], atol=1e-3, rtol=0)
    assert not mixing.partner_weights[:2].any() and mixing.partner_weights[2:].mean().item() == pytest.approx(
        0.5, abs=0.02
    )
    if kind == "mixup":
        assert fractions.std((2, 3, 4)).max() < 1e-3
        assert mixing.partner_weights[2:].std().item() == pytest.approx(12**-0.5, abs=0.01)
    else:
        boxes = fractions.amax(3, keepdim=True) * fractions.amax(4, keepdim=True)
        assert torch.equal(fractions, boxes) and set(fractions.unique().tolist()) == {0, 1}


def test_mixing_differs_by_step_and_view_and_not_by_how_the_batch_is_split():
    _, full_batch, mixing = mix_views("mixup", 8)
    assert torch.equal(mix_views("mixup", 4, sample_offset=4)[1], full_batch[:, 4:])
    assert (mix_views("mixup", 8, step=1)[1] != full_batch).all() and (
        mixing.partner_weights[2] != mixing.partner_weights[3]
    ).all()


def test_the_last_image_of_an_odd_batch_is_not_mixed():
    views, images, mixing = mix_views("mixup", 5)
    assert torch.equal(images[:, 4], views[2:, 4]) and mixing.partner_indices.tolist() == [1, 0, 3, 2, 4]


def test_rotated_views_match_their_rotation_targets(make_trainer, kernel_device):
    trainer = make_trainer(kernel_device, turn_weight=1, size=24, scales=[0.75], batch_size=16)
    step = trainer.step_runner
    step.copy_inputs(0, next(trainer.iter_batches(0, 1)))
    images, targets = step.transform.render(step.pixels)
    unrotated = step.transform.renderers["rotated"].render(step.pixels, step.transform.params["rotated"])[:2]
    assert images["rotated"].shape == (2, 16, 3, 12, 12) and targets.rotations.unique().tolist() == [0, 1, 2, 3]
    for view, rotated, rotation in zip(
        *(x.flatten(0, 1) for x in (unrotated, images["rotated"], targets.rotations)), strict=True
    ):
        torch.testing.assert_close(rotated, view.rot90(int(rotation), (1, 2)))


@pytest.mark.parametrize("options", [{"domain": "overhead"}, {"vertical_flip": 0.5}, {"quarter_turns": 1}], ids=str)
def test_rotation_prediction_is_inactive_without_an_upright_orientation(make_trainer, options):
    assert list(make_trainer(turn_weight=1, **options).objective.terms) == ["byol"]


def test_the_cost_of_rotated_views_is_independent_of_scales():
    for scales in ([1], [0.5, 0.75]):
        with_rotation, without_rotation = (
            estimate_forward_pass_cost(load_recipe("cpu", scales=scales, turn_weight=weight)) for weight in (1, 0)
        )
        assert with_rotation - without_rotation == pytest.approx(2 * 3 / 4)


def test_simclr_rejects_mixing():
    with pytest.raises(UsageError, match="--mix does nothing in SimCLR"):
        load_recipe(method="simclr", mix="mixup")
