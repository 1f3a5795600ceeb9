"""Each objective against a reference: plain torch modules in float64, one view and one pair at a time."""

import copy
import itertools

import pytest
import torch
from lightly.loss import DINOLoss, NTXentLoss, VICRegLoss
from torch import nn
from torch.nn import functional as F

from fastssl.models.heads import build_mlp
from fastssl.objectives.base import EMA_TEACHERS
from fastssl_kernels import parameter_layout

HIDDEN, PROJECTION, PROTOTYPES = 32, 16, 24


def copy_as_float64(module, weights):
    module = copy.deepcopy(module).cpu().double()
    module.load_state_dict({name.replace("network.", ""): tensor for name, tensor in weights.items()}, strict=False)
    return module


class UnitPrototypes(nn.Linear):
    def forward(self, x):
        return F.cosine_similarity(x[:, None], self.weight[None], dim=2)


def build_projector(method, feature_dim):
    if method == "dino":
        return nn.Sequential(
            build_mlp(feature_dim, HIDDEN, PROJECTION, 3), UnitPrototypes(PROJECTION, PROTOTYPES, bias=False)
        )
    return build_mlp(feature_dim, HIDDEN, PROJECTION, 3 if method == "vicreg" else 2, last_bias=method == "simclr")


def run_untracked(module, x):
    return torch.func.functional_call(module, {key: buffer.clone() for key, buffer in module.named_buffers()}, x)


class ReferenceObjective(nn.Module):
    def __init__(self, trainer):
        super().__init__()
        self.method = method = trainer.config.objective
        self.geometry = geometry = trainer.config.geometry
        objective = trainer.objective
        feature_dim = next(objective.student.projector.parameters()).shape[1]
        parts = {"backbone": trainer.backbone, "projector": build_projector(method.method, feature_dim)}
        self.student = copy_as_float64(nn.ModuleDict(parts), objective.student.state_dict())
        if teachers := objective.teachers.get(EMA_TEACHERS):
            self.teachers = [copy_as_float64(self.student, teachers.state_dict()[row]) for row in teachers.row_indices]
        terms = {}
        if method.method == "byol":
            terms["byol"] = nn.ModuleDict({"predictor": build_mlp(PROJECTION, HIDDEN, PROJECTION)})
        if method.method == "dino":
            self.criteria = [DINOLoss(PROTOTYPES, student_temp=method.temperature) for _ in self.teachers]
            for criterion, center in zip(self.criteria, itertools.cycle(objective.terms["dino"].centres)):
                criterion.center = center.cpu().double()
        if geometry.geo != "none" and geometry.geo_target != "invariant":
            projection_dim = PROTOTYPES if method.method == "dino" else PROJECTION
            embedding_dim = projection_dim if geometry.geo_input == "projector" else feature_dim
            input_dim = embedding_dim * (1 + (geometry.geo_combine == "concat"))
            output_dim = {"rotation": 1, "translation": 2, "scale": 1, "shear": 2, "all": 6}[geometry.geo_component]
            heads = [
                build_mlp(input_dim, 512, 8 if geometry.geo == "homography" else output_dim)
            ] * geometry.geo_modules
            terms["geo"] = nn.ModuleDict({"heads": nn.ModuleList(map(copy.deepcopy, heads))})
        if geometry.turn_weight:
            terms["turns"] = nn.ModuleDict({"head": build_mlp(feature_dim, 2048, 4)})
        self.terms = copy_as_float64(nn.ModuleDict(terms), objective.terms.state_dict())

    def project_untracked(self, view):
        return run_untracked(self.student.projector, run_untracked(self.student.backbone, view))

    def compute_warp_loss(self, view, warped, params, index):
        for part in ("backbone", "projector")[: 1 + (self.geometry.geo_input == "projector")]:
            warped = run_untracked(self.student[part], warped)
        if self.geometry.geo_target == "invariant":
            prediction, target = view, warped
        else:
            inputs = torch.cat([view, warped], 1) if self.geometry.geo_combine == "concat" else view - warped
            prediction, target = self.terms.geo.heads[index](inputs), params
        assert prediction.shape == target.shape
        if self.geometry.geo_loss == "mse":
            return F.mse_loss(prediction, target)
        return (prediction - target).cosh().log().mean()

    def run_teachers(self, views, step):
        """Return the projections of all views, once for each teacher that a view is paired with."""
        count = len(self.teachers)
        indices = range(count) if self.method.pairing == "all" else [None]
        rows = [[self.teachers[(j + step) % count if k is None else k] for j in range(len(views))] for k in indices]
        return [[t.projector(t.backbone(x)).detach() for t, x in zip(row, views, strict=True)] for row in rows]

    def compute_byol_loss(self, projections, images, step):
        p = [F.normalize(self.terms.byol.predictor(x)) for x in projections]
        detached = [[x.detach() for x in projections]]
        teacher_outputs = self.run_teachers(images["global"], step) if self.method.branches else detached
        terms = []
        for i, j in itertools.permutations(range(len(p)), 2):
            zs = [F.normalize(outputs[j]) for outputs in teacher_outputs]
            if self.method.loss == "contrastive":
                logits = sum(p[i] @ z.T for z in zs) / len(zs) / self.method.temperature
                terms.append(F.cross_entropy(logits, self.labels[i]))
            else:
                terms += [2 * (self.labels[i] * torch.cdist(p[i], z).square()).sum(1).mean() for z in zs]
        return sum(terms) / len(terms)

    def compute_dino_loss(self, projections, images, step):
        local = [self.project_untracked(view) for view in images.get("local", ())]
        teacher_outputs = self.run_teachers(images["global"], step)
        pairs = zip(self.criteria, teacher_outputs, strict=False)
        return sum(criterion(outputs, projections + local) for criterion, outputs in pairs) / len(teacher_outputs)

    def compute_simclr_loss(self, projections, *_):
        pairs = list(itertools.combinations(projections, 2))
        return sum(NTXentLoss(self.method.temperature)(*pair) for pair in pairs) / len(pairs)

    def compute_vicreg_loss(self, projections, *_):
        return VICRegLoss(*self.method.vicreg_weights)(*projections)

    def forward(self, images, augmentation, step):
        params, mixed = augmentation.warp_params.cpu().double(), images.get("mixed", ())
        view_count, batch_size = images["global"].shape[:2]
        self.labels = torch.eye(batch_size).double().repeat(view_count, 1, 1)
        if augmentation.mixing:
            partner_weights = augmentation.mixing.partner_weights.cpu().double()[..., None]
            self.labels = self.labels.lerp(self.labels[:, torch.arange(batch_size) ^ 1], partner_weights)
        features = [self.student.backbone(view) for view in images["global"][: view_count - len(mixed)]]
        projections = [self.student.projector(x) for x in features] + [self.project_untracked(view) for view in mixed]
        loss = getattr(self, f"compute_{self.method.method}_loss")(projections, images, step)
        embeddings = projections if self.geometry.geo_input == "projector" else features
        for i, warped in enumerate(images.get("warped", ())):
            loss = loss + self.geometry.geo_weight * self.compute_warp_loss(embeddings[i], warped, params[i], i)
        for i, rotated in enumerate(images.get("rotated", ())):
            logits = self.terms.turns.head(run_untracked(self.student.backbone, rotated))
            loss = loss + self.geometry.turn_weight * F.cross_entropy(logits, augmentation.rotations[i].cpu()) / 2
        return loss


def compute_loss_and_grads(trainer, step):
    trainer.step_runner.copy_inputs(step, next(trainer.iter_batches(0, 1)))
    images, augmentation = trainer.step_runner.transform.render(trainer.step_runner.pixels)
    loss = trainer.objective(trainer.step_runner.forward(images, augmentation))["loss"]
    return (images, augmentation), loss, torch.autograd.grad(loss, list(trainer.objective.parameters()))


def perturb_teachers(trainer):
    for teacher in trainer.objective.teachers.values():
        teacher.ema.averages.mul_(1 + 0.3 * torch.randn_like(teacher.ema.averages))
    if "dino" in trainer.objective.terms:
        trainer.objective.terms["dino"].centres.normal_(0, 0.05)
    return trainer


DINO = {"method": "dino", "prototypes": PROTOTYPES, "local_crops": 3}
CASES = [
    *({"method": method, "geo": geo} for method in ("byol", "simclr") for geo in ("none", "affine", "homography")),
    {"branches": 2, "geo": "homography", "geo_weight": 0.3},
    {"branches": 3, "geo": "affine"},
    {"branches": 3, "pairing": "rotate", "geo": "affine", "geo_target": "matrix"},
    {"decays": [0.9, 0.9, 0.9]},
    {"decays": [0.9, 0.99, 0.9]},
    {"decays": [0.9, 0.99, 0.9], "pairing": "rotate"},
    {"branches": 2, "loss": "contrastive"},
    {"branches": 3, "loss": "contrastive", "mix": "mixup", "turn_weight": 0.5, "geo": "affine", "scales": [0.5]},
    {"mix": "cutmix"},
    {"branches": 0, "loss": "contrastive"},
    {"method": "simclr", "turn_weight": 0.3, "simclr_views": 4},
    {"geo": "affine", "geo_component": "rotation", "geo_loss": "logcosh"},
    {"method": "simclr", "geo": "affine", "geo_component": "shear", "geo_combine": "concat"},
    {"method": "simclr", "geo": "affine", "geo_input": "projector"},
    {"method": "simclr", "geo": "affine", "geo_target": "invariant"},
    {"branches": 2, "geo": "homography", "geo_modules": 2, "geo_input": "projector"},
    DINO | {"local_scale": 0.75},
    DINO | {"branches": 3, "geo": "affine", "geo_input": "projector"},
    DINO | {"branches": 2, "pairing": "rotate", "local_crops": 0},
    DINO | {"local_scale": 1, "geo": "homography"},
    {"method": "vicreg", "geo": "affine"},
    {"method": "vicreg", "batch_size": 32, "vicreg_weights": [3, 7, 2]},
    pytest.param({"backbone": "resnet10t", "geo": "affine", "unfused": ["norm", "pooling"]}, marks=pytest.mark.slow),
    pytest.param({"backbone": "resnet10t", "geo": "affine"}, marks=pytest.mark.slow),
    {"backbone": "test_efficientnet"},
]


def compare_with_reference(trainer):
    """Assert that the loss and the running statistics are equal, and return the gradient's relative error."""
    reference = ReferenceObjective(perturb_teachers(trainer))
    (images, augmentation), loss, grads = compute_loss_and_grads(trainer, step=4)
    expected = reference({name: views.cpu().double() for name, views in images.items()}, augmentation, step=4)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    names = [name.replace("network.", "") for name, _ in trainer.objective.named_parameters()]
    assert set(names) == {name for name, _ in reference.named_parameters()}
    actual_grads = torch.cat([grad.flatten() for grad in grads]).cpu()
    expected_grads = torch.cat([reference.get_parameter(name).grad.flatten() for name in names])
    for name, buffer in trainer.backbone.named_buffers():
        torch.testing.assert_close(buffer.cpu(), reference.student.backbone.get_buffer(name).to(buffer.dtype))
    if "dino" in trainer.objective.terms:
        for center, criterion in zip(trainer.objective.terms["dino"].centres, reference.criteria, strict=False):
            torch.testing.assert_close(center.cpu(), criterion.center.float())
    return ((actual_grads - expected_grads).norm() / expected_grads.norm()).item()


@pytest.mark.parametrize("options", CASES, ids=str)
def test_loss_gradients_and_running_statistics_equal_the_reference(make_trainer, device, options):
    """The gradient is discontinuous at ties in ReLU and max pooling, which float32 may resolve differently.

    Whether a batch has such a tie depends on the CPU's rounding, so the gradient must match for one of several seeds.
    test_dense_losses.py covers `dense_weight`.
    """
    tolerance = 1e-3 if options.get("backbone") == "resnet10t" else 1e-4  # most of its batches have ties
    trainers = (make_trainer(device, dense_weight=0, seed=seed, **options) for seed in range(10))
    assert any(compare_with_reference(trainer) < tolerance for trainer in trainers)


def test_round_robin_gradients_average_to_those_of_all_pairs_over_k_steps(make_trainer):
    def compute_gradient(pairing, step):
        trainer = perturb_teachers(make_trainer(branches=3, pairing=pairing))
        sample_params = trainer.step_runner.transform.sample_params
        trainer.step_runner.transform.sample_params = lambda seed, _, *args: sample_params(seed, 0, *args)
        return torch.cat([grad.flatten() for grad in compute_loss_and_grads(trainer, step)[2]])

    round_robin, all_pairs = (
        torch.stack([compute_gradient("rotate", step) for step in range(3)]),
        compute_gradient("all", 0),
    )
    assert (round_robin.mean(0) - all_pairs).norm() < 1e-4 * all_pairs.norm() < (round_robin[0] - all_pairs).norm()


@pytest.mark.parametrize(("options", "views"), [({}, 12), ({"pairing": "rotate"}, 4), ({"decays": [0.99] * 3}, 4)])
def test_teachers_process_the_expected_view_count(make_trainer, options, views):
    teachers = make_trainer(branches=3, **options).objective.teachers[EMA_TEACHERS]
    tasks = teachers.get_forward_tasks({"global": torch.randn(4, 8, 3, 16, 16)})
    assert sum(len(forward().projections) for forward in tasks) == views


@pytest.mark.parametrize("method", ["byol", "simclr", "dino", "vicreg"])
def test_no_parameter_is_trained_on_rounding_error_alone(make_trainer, method):
    grads = compute_loss_and_grads(make_trainer(method=method, geo="affine"), step=0)[2]
    assert min(grad.abs().max() for grad in grads) > 1e-4


def test_local_crops_are_small_and_sampled_independently(make_trainer):
    trainer = make_trainer(**DINO | {"local_area": [0.1, 0.3], "local_scale": 0.5, "size": 24, "batch_size": 64})
    (images, _), *_ = compute_loss_and_grads(trainer, step=0)
    assert images["global"].shape == (2, 64, 3, 24, 24) and images["local"].shape == (3, 64, 3, 12, 12)
    view_params = {name: group.view_params for name, group in trainer.step_runner.transform.params.items()}
    areas = {
        name: params[..., parameter_layout.HEIGHT] * params[..., parameter_layout.WIDTH] / 16**2
        for name, params in view_params.items()
    }
    assert 0.07 < areas["local"].min() < areas["local"].max() < 0.35 < areas["global"].min()
    assert (
        view_params["local"][0, :, parameter_layout.FACTOR] != view_params["global"][0, :, parameter_layout.FACTOR]
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["swin_tiny_patch4_window7_224", "tiny_vit_11m_224"])
def test_teachers_have_no_drop_path_and_no_stale_cache(make_trainer, backbone):
    trainer = make_trainer(backbone=backbone, size=32)
    teachers, images = trainer.objective.teachers[EMA_TEACHERS], {"global": torch.randn(2, 8, 3, 32, 32)}
    (forward,) = teachers.get_forward_tasks(images)
    first = forward().projections
    assert torch.equal(forward().projections, first)
    assert not torch.equal(*(trainer.objective.student(images)["global"].features for _ in range(2)))
    for name, weights in teachers.state_dict()[0].items():
        if "bias_table" in name or "attention_biases" in name:  # TinyViT caches these in eval mode
            weights.normal_(0, 3)
    assert not torch.equal(forward().projections, first)
