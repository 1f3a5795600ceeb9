"""The interface of `fastssl.LossTerm`, on single steps. tests/trainer/training/test_custom_runs.py has whole runs."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastssl
from fastssl import LossTerm, UsageError, ViewGroup
from fastssl.config.resolution import resolve_new_run
from fastssl.engine.builder import Resources, build_trainer
from fastssl.engine.term_checks import check_custom_terms
from fastssl.training.custom_arguments import extract_custom_objects
from fastssl.training.run_spec import build_base_spec
from fastssl_pipelines.preparation.prepare import open_dataset
from support.custom_terms import Alignment, DenseAlignment
from support.helpers import run_steps

EXAMPLE = Path(__file__).parents[3] / "examples" / "custom_loss.py"


@pytest.fixture
def build_custom_trainer(tiny):
    def build(**options):
        options, custom = extract_custom_objects(tiny | options)
        resources = Resources(open_dataset(tiny["data"]), torch.device("cpu"), custom=custom)
        return build_trainer(*build_base_spec(resolve_new_run("byol", options), resources), resources)

    return build


def make_term(compute_loss, **attributes):
    """Return a class whose loss is `compute_loss(self, projections)`."""

    def forward(self, outputs):
        return compute_loss(self, outputs.student["global"].projections)

    return type("MyLoss", (LossTerm,), {"forward": forward} | attributes)


def compute_outputs(trainer):
    step = trainer.step_runner
    step.copy_inputs(0, next(trainer.iter_batches(0, 1)))
    return step.forward(*step.transform.render(step.pixels))


def test_the_example_matches_lightly(build_custom_trainer):
    from lightly.loss import BarlowTwinsLoss

    trainer = build_custom_trainer(method=runpy.run_path(str(EXAMPLE))["BarlowTwins"].configure(redundancy_weight=0.1))
    outputs = compute_outputs(trainer)
    assert outputs.student["global"].projections.shape == (2, 8, 16) and not outputs.teachers
    expected = BarlowTwinsLoss(0.1)(*outputs.student["global"].projections)
    assert trainer.objective(outputs)["loss"].item() == pytest.approx(expected.item(), rel=1e-4)
    assert len(EXAMPLE.read_text().splitlines()) <= 30


def test_an_added_term_is_weighted_and_its_plain_head_trains_in_bf16(build_custom_trainer):
    trainer = build_custom_trainer(method="simclr", losses=Alignment.configure(weight=3), precision="bf16")
    head = trainer.objective.terms["custom1"].head
    initial_weight = head.weight.detach().clone()
    losses = trainer.train_step(0, trainer.iter_batches(0, 1)).losses
    torch.testing.assert_close(losses["loss"], losses["simclr_loss"] + 3 * losses["alignment_loss"])
    assert not torch.equal(head.weight, initial_weight) and Alignment.weight == 1


def test_the_validation_and_other_calls_do_not_change_a_run(build_custom_trainer):
    reference = build_custom_trainer(method="dino", prototypes=24)
    trainer = build_custom_trainer(method="dino", prototypes=24, losses=[Alignment.configure(weight=0)])
    assert run_steps(trainer, 0, 2) == run_steps(reference, 0, 2)
    torch.testing.assert_close(trainer.backbone.state_dict(), reference.backbone.state_dict(), atol=0, rtol=0)
    assert list(build_custom_trainer(method="simclr").objective.terms) == ["simclr"]


@pytest.mark.parametrize(
    ("argument", "options"), [("method", {}), ("losses", {"method": "simclr", "geo": "homography"})], ids=str
)
def test_a_term_receives_what_it_requests(build_custom_trainer, argument, options):
    term = DenseAlignment.configure(view_count=3, view_groups=[ViewGroup("small", 2, 0.5, (0.1, 0.3))])
    outputs = compute_outputs(build_custom_trainer(**options, **{argument: term}, branches=2))
    shapes = {name: tuple(output.feature_map.shape) for name, output in outputs.student.items()}
    assert shapes == {"global": (3, 8, 512, 4, 4), "warped": (1, 8, 512, 4, 4), "small": (2, 8, 512, 2, 2)}
    targets = outputs.get_ema_targets().features
    assert targets.shape == (2, 3, 8, 16) and not targets.requires_grad
    areas = outputs.get_view_matrices("small")[..., :2, :2].det().abs()
    assert areas.min() > 0.07 and areas.max() < 0.36  # crops are rounded to whole pixels


def test_mixing_leaves_a_term_its_unmixed_views(build_custom_trainer):
    outputs = compute_outputs(build_custom_trainer(losses=[Alignment], mix="mixup"))
    assert {name: len(output.features) for name, output in outputs.student.items()} == {"global": 2, "mixed": 1}


def test_literal_attributes_are_recorded():
    attributes = {
        "limit": float("inf"),
        "names": {"b", "a"},
        "rate": np.float64(0.5),
        "function": torch.sin,
        "_hidden": 1,
    }
    (loss,) = extract_custom_objects({"losses": [type("Term", (Alignment,), attributes)]})[0]["losses"]
    assert loss["attributes"] == {"limit": "inf", "names": "['a', 'b']", "noise_std": "0.1", "rate": "0.5"}


def test_mapped_positions_resample_a_view_to_its_warp(build_custom_trainer):
    trainer = build_custom_trainer(method=DenseAlignment)
    outputs, step = compute_outputs(trainer), trainer.step_runner
    images = step.transform.render(step.pixels)[0]
    matrices = [outputs.get_view_matrices(group)[0] for group in ("warped", "global")]
    grid, is_visible = outputs.map_positions(*matrices, (16, 16))
    is_interior = is_visible & (grid.abs() < 15 / 16).all(-1)
    resampled = F.grid_sample(images["global"][0], grid, align_corners=False)
    assert is_interior.float().mean() > 0.2
    actual, expected = (views.movedim(1, -1)[is_interior] for views in (resampled, images["warped"][0]))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_a_method_can_replace_the_projector(build_custom_trainer):
    term = type("Wide", (Alignment,), {"build_projector": classmethod(lambda cls, config, dim: nn.Linear(dim, 5))})
    assert build_custom_trainer(method=term).objective.terms["custom1"].head.in_features == 5


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_a_custom_method_has_the_defaults_of_simclr(device_type):
    names = {"backbone", "optimiser", "lr", "batch_size", "hidden", "projection", "scales", "epochs", "jitter"}
    custom, simclr = (
        resolve_new_run(None, extract_custom_objects({"method": method})[0], device_type).to_options(include=names)
        for method in (Alignment, "simclr")
    )
    assert custom == simclr


class WithoutContext(Alignment):
    def __init__(self, temperature=0.1, dim=4):
        super().__init__()


class WithoutSuperCall(Alignment):
    def __init__(self, context):
        pass


MISTAKES = {
    "subclass of fastssl.LossTerm .received MSELoss": nn.MSELoss,
    "subclass of fastssl.LossTerm .received an object of type str": "simclr",
    "LossTerm has no loss: define forward": LossTerm,
    "WithoutContext must define __init__.self, context": WithoutContext,
    r"must call super\(\).__init__\(context\)": WithoutSuperCall,
    r"'my' of MyLoss must be a scalar tensor .received shape \[2, 8\]": make_term(lambda _, z: z.sum(-1)),
    "must be a scalar tensor .received float": make_term(lambda _, z: z.sum().item()),
    "must be a scalar tensor .received NoneType": make_term(lambda _, z: None),
    "'b' of MyLoss has no gradient": make_term(lambda _, z: {"a": z.sum(), "b": z.detach().sum()}),
    "returns no loss": make_term(lambda _, z: {}),
    "ByolLoss and MyLoss both have a loss named 'byol'": make_term(lambda _, z: {"byol": z.sum()}),
    "loss_weights has 'b'": make_term(lambda _, z: {"a": z.sum()}, loss_weights={"b": 2}),
    "set requires_feature_map": DenseAlignment.configure(requires_feature_map=False),
    "set required_inputs": DenseAlignment.configure(required_inputs=()),
    "required_inputs must be a list": Alignment.configure(required_inputs="label"),
    "weight must be a number": Alignment.configure(weight="high"),
    "Alignment.warp cannot be 'shear'": Alignment.configure(warp="shear"),
    "Alignment.view_groups.0.scale cannot be 0": Alignment.configure(view_groups=[ViewGroup("local", 1, 0)]),
    "reserved view group 'global': set view_count": Alignment.configure(view_groups=[ViewGroup("global", 4)]),
    "may set only name": Alignment.configure(view_groups=[ViewGroup("local", 1, is_rotated=True)]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_one_line_and_writes_nothing(tiny, message):
    with pytest.raises(UsageError, match=message) as error:
        fastssl.train("byol", **tiny, losses=[MISTAKES[message]], out="run")
    assert "\n" not in str(error.value) and not Path("run").exists()


def test_conflicting_arguments_are_rejected(build_custom_trainer):
    instance = build_custom_trainer(method=Alignment).objective.terms["custom1"]
    with pytest.raises(UsageError, match="method takes a class, not an instance: pass Alignment"):
        build_custom_trainer(method=instance)
    with pytest.raises(UsageError, match=r"no class attribute 'wieght'.*weight"):
        Alignment.configure(wieght=2)
    with pytest.raises(UsageError, match="different views named 'warped'"):
        build_custom_trainer(losses=[DenseAlignment], geo="affine")
    with pytest.raises(UsageError, match="DenseAlignment needs a target network"):
        build_custom_trainer(method=DenseAlignment, branches=0)
    with pytest.raises(UsageError, match="--tau does nothing because Alignment has no target networks"):
        build_custom_trainer(method=Alignment, tau=0.9)
    with pytest.raises(UsageError, match="--method custom has no class"):
        build_custom_trainer(method="custom")


def compute_with_assignment(term, projections):
    term.center = projections.detach().mean()
    return (projections - term.center).square().mean()


UNCAPTURABLE_TERMS = {
    "item": make_term(lambda _, z: z.sum() / z.max().item()),
    "mask": make_term(lambda _, z: z[z > 0].sum()),
    "host copy": make_term(lambda _, z: (z * torch.randn(16).to(z.device)).sum()),
    "eigh": make_term(lambda _, z: torch.linalg.eigh(z[0] @ z[0].T)[0].sum()),
    "inv": make_term(lambda _, z: torch.linalg.inv(z[0] @ z[0].T).sum()),
    "assignment": make_term(compute_with_assignment),
    "schedule": make_term(
        lambda term, z: term.scale * z.sum(), prepare_step=lambda term, progress, _: setattr(term, "scale", progress)
    ),
}


def check_capture(trainer, mode="auto"):
    """Return whether the step would keep its CUDA graph on a GPU."""
    trainer.step_runner.uses_cuda_graph = True
    check_custom_terms(trainer.step_runner, next(trainer.iter_batches(0, 1)), mode)
    return trainer.step_runner.uses_cuda_graph


@pytest.mark.parametrize("name", UNCAPTURABLE_TERMS)
def test_a_term_that_cannot_be_captured_runs_without_a_graph(build_custom_trainer, capsys, name):
    trainer = build_custom_trainer(method=UNCAPTURABLE_TERMS[name])
    assert not check_capture(trainer) and "A CUDA graph cannot capture MyLoss" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"cannot capture MyLoss .*remove --cuda-graph on"):
        check_capture(trainer, "on")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_other_terms_keep_the_graph(build_custom_trainer, precision):
    assert check_capture(build_custom_trainer(method=DenseAlignment, losses=[Alignment], precision=precision))


@pytest.mark.slow
def test_custom_terms_compile_whole_and_once(build_custom_trainer):
    compiled, plain = (build_custom_trainer(method=DenseAlignment, losses=[Alignment]) for _ in range(2))
    compiled.objective.compile(backend="aot_eager", fullgraph=True)
    losses = run_steps(compiled, 0, 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        losses += run_steps(compiled, 1, 3)
    assert losses == pytest.approx(run_steps(plain, 0, 3), rel=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize(("term", "has_graph"), [(DenseAlignment, True), (UNCAPTURABLE_TERMS["item"], False)])
def test_a_gpu_captures_the_terms_that_it_can(tiny, term, has_graph):
    run = fastssl.train("byol", **tiny | {"device": "cuda"}, losses=[term, Alignment])
    assert ("CUDA graph" in (run / "run.json").read_text()) == has_graph
