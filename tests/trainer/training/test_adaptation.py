import numpy as np
import pytest
import torch

import fastssl
from fastssl.config.recipes import load_recipe
from fastssl.inference import extractor
from fastssl.runs.run_directory import RunDirectory
from support.helpers import load_run_weights, run_steps

DESTRUCTIVE_OPTIONS = {"optimiser": "sgd", "lr": 1, "weight_decay": 1, "backbone_rate": 1, "layer_decay": 1}


def test_init_selects_the_adapt_recipe_by_default():
    assert (
        load_recipe(init="pretrained")
        == load_recipe("adapt", init="pretrained")
        != load_recipe("default", init="pretrained")
    )


def list_trained_keys(trainer):
    before = trainer.make_extractor().backbone.state_dict()
    run_steps(trainer, 0, 2)
    after = trainer.make_extractor().backbone.state_dict()
    return {key for key in before if not torch.equal(before[key], after[key])}


def test_a_vit_adapts_the_linear_layers_of_its_first_blocks_on_small_views(make_trainer):
    assert load_recipe(init="pretrained", backbone="dinov2") == load_recipe(
        "adapt-vit", init="pretrained", backbone="dinov2"
    )
    trainer = make_trainer(recipe="adapt-vit", backbone="test_vit", size=160, hidden=None, projection=None)
    layer_names = "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"
    assert list_trained_keys(trainer) == {f"blocks.{index}.{name}.weight" for index in range(4) for name in layer_names}
    assert all(".lora_" in name for name in trainer.step_runner.optimizer.parameters)
    assert trainer.schedule.view_sizes == [128]


@pytest.mark.parametrize(
    ("options", "prefixes"),
    [
        ({"last_blocks": 2}, ("blocks.4.", "blocks.5.", "norm.")),
        ({"first_blocks": 1}, ("cls_token", "pos_embed", "patch_embed.", "blocks.0.")),
        ({"first_blocks": 6}, ""),
    ],
    ids=str,
)
def test_block_options_override_the_recipe(make_trainer, options, prefixes):
    trainer = make_trainer(recipe="adapt-vit", backbone="test_vit", size=32, lora_rank=0, **options)
    assert list_trained_keys(trainer) == {key for key in trainer.backbone.state_dict() if key.startswith(prefixes)}


def test_only_simclr_accepts_no_projector():
    assert load_recipe("adapt-vit", branches=1).objective.hidden == 1024
    with pytest.raises(fastssl.UsageError, match="--hidden 0 is only for SimCLR"):
        load_recipe("adapt-vit", method="vicreg", hidden=0)


def test_the_frozen_blocks_of_a_resnet_keep_their_statistics(make_trainer):
    trainer = make_trainer(backbone="resnet10t", last_blocks=1)
    before = {name: tensor.clone() for name, tensor in trainer.backbone.state_dict().items()}
    run_steps(trainer, 0, 2)
    changed_names = {
        name for name, tensor in trainer.backbone.state_dict().items() if not torch.equal(tensor, before[name])
    }
    assert changed_names == {name for name in before if name.startswith("layer4.")}


@pytest.mark.parametrize("options", [{}, {"teacher": "dinov2"}], ids=str)
def test_pretrained_weights_default_to_their_pretraining_size(options):
    sizes = [load_recipe(init=init, **options).resolve_defaults(32).views.size for init in ("pretrained", "weights.pt")]
    assert (
        sizes == [224, 32] and load_recipe(init="pretrained", size=96, **options).resolve_defaults(32).views.size == 96
    )


def test_only_a_pretrained_backbone_without_batch_norm_gets_the_lower_lr(make_trainer, finished_run):
    torch.save(make_trainer(backbone="test_vit").backbone.state_dict(), "vit.pt")

    def measure_first_update(**options):
        trainer = make_trainer(recipe="adapt", layer_decay=1, warmup_epochs=0, weight_decay=0, **options)
        weight = next(parameter for parameter in trainer.backbone.parameters() if parameter.ndim == 4)
        before = weight.clone()
        run_steps(trainer, 0, 1)
        return (weight - before).abs().max().item()  # Adam's first step is its rate

    steps = [
        measure_first_update(init=finished_run),
        measure_first_update(backbone="test_vit"),
        measure_first_update(backbone="test_vit", init="vit.pt"),
    ]
    assert steps == pytest.approx([2e-4, 2e-4, 0.12 * 2e-4], rel=0.01)


def test_adaptation_freezes_the_batch_norms(tiny, finished_run):
    start, end = load_run_weights(finished_run), load_run_weights(fastssl.train(**tiny, init=finished_run, blend=[1]))
    assert {name for name in start if not torch.equal(start[name], end[name])} == {f"{n}.0.weight" for n in range(4)}


def test_a_blend_lies_between_the_starting_and_the_trained_weights(tiny, finished_run):
    options = tiny | {"init": finished_run, "freeze_norms": False}
    trained, blended = (load_run_weights(fastssl.train(**options, blend=[fraction])) for fraction in (1, 0.25))
    for name, start in load_run_weights(finished_run).items():
        if start.is_floating_point() and "running" not in name:
            assert not torch.equal(trained[name], start)
            torch.testing.assert_close(blended[name], 0.75 * start + 0.25 * trained[name])


@pytest.fixture
def eight_classes(tiny):
    """`tiny` with harder data, since collapsed features still separate its three classes."""
    rng, labels = np.random.default_rng(0), np.arange(96) % 8
    tints = 60 * (labels[:, None] >> np.arange(3) & 1)
    images = (rng.integers(0, 190, (96, 16, 16, 3)) + tints[:, None, None]).astype(np.uint8)
    np.savez("tints.npz", x_train=images[:64], y_train=labels[:64], x_test=images[64:], y_test=labels[64:])
    return tiny | {"data": "tints.npz"}


def test_training_that_harms_is_undone_by_the_training_labels_alone(eight_classes, finished_run, monkeypatch, capsys):
    from fastssl.training import finalization

    call, splits = extractor.FeatureExtractor.__call__, []
    monkeypatch.setattr(
        extractor.FeatureExtractor,
        "__call__",
        lambda self, subset, *args: (splits.append(subset.split), call(self, subset, *args))[1],
    )
    monkeypatch.setattr(finalization, "_should_evaluate", lambda *_: splits.append("saved"))
    run = fastssl.train(**eight_classes, init=finished_run, blend=[0, 1], **DESTRUCTIVE_OPTIONS)
    assert "keeps those" in capsys.readouterr().err and splits[: splits.index("saved")] == ["train", "train"]
    assert all(
        torch.equal(load_run_weights(run)[name], start)
        for name, start in load_run_weights(finished_run).items()
        if start.ndim
    )


def test_accuracy_below_the_initial_weights_logs_a_warning(eight_classes, finished_run, capsys):
    run = RunDirectory("run")
    fastssl.train(**eight_classes, init=finished_run, blend=[1], **DESTRUCTIVE_OPTIONS, out=run.path)
    assert (
        run.load_report_data()["knn"] < run.load_report_data()["start_knn"]
        and "ends below its initial weights" in capsys.readouterr().err
    )


@pytest.mark.parametrize("options", [{}, {"backbone": "dinov2"}, {"teacher": "dinov2"}], ids=str)
def test_default_views_preserve_orientation_and_color(options):
    config = load_recipe(init="pretrained", **options)
    assert (config.views.flip, config.views.vertical_flip, config.views.quarter_turns) == (0, 0, 0)
    assert (config.views.grey, config.views.solarise) == (0, 0) and config.views.jitter[3] <= 0.02
    assert load_recipe(init="pretrained", domain="overhead", **options).views.quarter_turns == 1
