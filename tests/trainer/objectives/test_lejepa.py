import math

import numpy as np
import pytest
import torch
from scipy import integrate

import fastssl
from fastssl.objectives.base import EncoderOutput
from fastssl.objectives.methods.lejepa import LeJepaLoss
from support.helpers import assert_same_weights, fail_at_step, run_steps

SAMPLERS = {
    "normal": lambda rng: rng.normal(size=64),
    "shifted": lambda rng: rng.normal(0.5, 1, 64),
    "uniform": lambda rng: rng.uniform(-3, 3, 64),
    "collapsed": lambda rng: np.zeros(64),
}


def compute_closed_form_statistic(samples):
    """The BHEP statistic with beta = 1 (Henze and Zirkler, 1990), whose weight is exp(-t^2 / 2) / sqrt(2 pi)."""
    pair_term = np.exp(-np.square(samples[:, None] - samples) / 2).mean()
    return len(samples) * (pair_term - math.sqrt(2) * np.exp(-np.square(samples) / 4).mean() + 1 / math.sqrt(3))


@pytest.mark.parametrize("distribution", SAMPLERS)
def test_the_statistic_matches_its_closed_form_and_quadrature(make_trainer, distribution):
    samples = SAMPLERS[distribution](np.random.default_rng(0))
    context = make_trainer(method="lejepa").objective.context

    def compute_statistic(term_class):
        return term_class(context).compute_epps_pulley(torch.tensor(samples).view(1, -1, 1)).item()

    def compute_integrand(frequency):
        return abs(np.exp(1j * frequency * samples).mean() - (weight := math.exp(-(frequency**2) / 2))) ** 2 * weight

    untruncated = compute_statistic(LeJepaLoss.configure(max_frequency=8.0, frequency_count=65))
    assert untruncated == pytest.approx(math.sqrt(2 * math.pi) * compute_closed_form_statistic(samples), rel=1e-4)
    expected = len(samples) * integrate.quad(compute_integrand, -3, 3)[0]
    assert compute_statistic(LeJepaLoss) == pytest.approx(expected, rel=2e-3)


def test_sigreg_and_its_gradient_match_lightly(make_trainer):
    from lightly.loss import SIGReg

    step = make_trainer(method="lejepa").step_runner
    term, embeddings = step.objective.terms["lejepa"], (2 * torch.randn(4, 8, 16) + 0.3).requires_grad_()
    torch.manual_seed(1)
    expected = SIGReg(num_vectors=term.direction_count)(embeddings)
    term.prepare_step(0, torch.Generator().manual_seed(1))  # the same directions
    outputs = fastssl.ForwardOutputs({"global": EncoderOutput(None, embeddings)}, {}, None)
    actual = term(outputs)["sigreg"]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, embeddings)[0] for loss in (actual, expected)))


def test_all_views_are_pulled_to_the_mean_of_the_global_views(make_trainer, device):
    trainer = make_trainer(device, method="lejepa", local_crops=2, sigreg_weight=0.2)
    step = trainer.step_runner
    step.copy_inputs(0, next(trainer.iter_batches(0, 1)))
    outputs = step.forward(*step.transform.render(step.pixels))
    losses, global_views = trainer.objective(outputs), outputs.student["global"].projections
    views = [*global_views, *outputs.student["local"].projections]
    assert len(views) == 6
    expected = sum(torch.nn.functional.mse_loss(view, sum(global_views) / 4) for view in views) / 6
    torch.testing.assert_close(losses["invariance_loss"], expected)
    torch.testing.assert_close(losses["loss"], 0.8 * expected + 0.2 * losses["sigreg_loss"])


def test_directions_depend_only_on_the_seed_and_the_step(make_trainer):
    def get_directions(trainer, step_index):
        run_steps(trainer, step_index, step_index + 1)
        return trainer.objective.terms["lejepa"].directions.clone()

    trainer, other = make_trainer(method="lejepa"), make_trainer(method="lejepa", batch_size=4)
    address = trainer.objective.terms["lejepa"].directions.data_ptr()
    first, second = get_directions(trainer, 0), get_directions(trainer, 1)
    assert torch.equal(second, get_directions(other, 1)) and not torch.equal(first, second)
    assert not torch.equal(second, get_directions(make_trainer(method="lejepa", seed=1), 1))
    assert trainer.objective.terms["lejepa"].directions.data_ptr() == address


@pytest.mark.slow
def test_a_resumed_run_equals_an_uninterrupted_one(tiny):
    options = tiny | {"recipe": "byol", "method": "lejepa", "max_steps": 4, "checkpoint_every": 2}
    with fail_at_step(3):
        fastssl.train(**options, out="resumed")
    assert_same_weights(fastssl.train(out="resumed"), fastssl.train(**options))
