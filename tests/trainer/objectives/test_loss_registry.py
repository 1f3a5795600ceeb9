import pytest
import torch

from fastssl import UsageError
from fastssl.config.recipes import load_recipe
from fastssl.config.schema import GeometryConfig
from fastssl.models.dense_features import DenseBackbone
from fastssl.objectives.base import GLOBAL, LossTerm
from fastssl.objectives.registry import AUXILIARY_LOSSES, LossSpec, select_loss_terms
from support.helpers import run_steps


class FeatureMapLoss(LossTerm):
    config_class = GeometryConfig
    requires_feature_map = True

    def forward(self, outputs):
        self.output = outputs.concatenate_global_views()
        return {"feature_map": self.output.feature_map.float().square().mean()}


@pytest.fixture
def dense_loss(monkeypatch):
    monkeypatch.setitem(AUXILIARY_LOSSES, "dense", LossSpec(FeatureMapLoss, lambda config: True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"method": "simclr"}, ["simclr"]),
        ({"geo": "affine", "turn_weight": 1}, ["byol", "geo", "turns", "correspondence"]),
        ({"method": "vicreg", "teacher": ["dinov2"]}, ["vicreg", "distillation", "dense_distillation"]),
    ],
    ids=str,
)
def test_terms_are_selected_by_their_conditions(options, expected):
    assert list(select_loss_terms(load_recipe("byol", **options))) == expected


@pytest.mark.parametrize(("backbone", "channel_count"), [("convnet", 512), ("convnet6", 256)])
def test_a_registered_term_receives_its_section_and_the_feature_map(make_trainer, dense_loss, backbone, channel_count):
    trainer = make_trainer(backbone=backbone, mix="mixup")
    assert torch.tensor(run_steps(trainer, 0, 1)).isfinite().all()
    term = trainer.objective.terms["dense"]
    assert term.config is trainer.config.geometry
    assert term.output.feature_map.shape == (2, 8, channel_count, 4, 4) and term.output.feature_map.requires_grad
    torch.testing.assert_close(term.output.feature_map.mean((3, 4)), term.output.features)


def test_no_feature_map_is_computed_unless_a_term_requires_it(make_trainer, monkeypatch):
    monkeypatch.delattr(DenseBackbone, "forward")
    assert make_trainer().objective.encode_views({GLOBAL: torch.randn(2, 8, 3, 16, 16)})[GLOBAL].feature_map is None


def test_patch_drop_is_rejected_with_a_dense_term(make_trainer, dense_loss):
    with pytest.raises(UsageError, match="no complete feature map"):
        make_trainer(backbone="test_vit", size=32, patch_drop=0.5)


def test_required_inputs_are_the_union_over_terms(make_trainer, monkeypatch):
    assert make_trainer().objective.required_inputs == ()
    for name, inputs in {"first": ("sample_index", "label"), "second": ("label",)}.items():
        term_class = type(name, (LossTerm,), {"config_class": GeometryConfig, "required_inputs": inputs})
        monkeypatch.setitem(AUXILIARY_LOSSES, name, LossSpec(term_class, lambda config: True))
    assert make_trainer().objective.required_inputs == ("label", "sample_index")
