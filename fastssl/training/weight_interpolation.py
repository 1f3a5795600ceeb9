"""Ends an adaptation with an interpolation of its initial and trained weights (WiSE-FT).

The selection uses training images only. Several fractions of the trained weights are compared by few-shot accuracy
and by few-shot mIoU. If the labels and masks are too few for that, nearest neighbours decide: see feature_retention.py.
"""

import shlex
from collections.abc import Sequence
from statistics import fmean

from fastssl.config.model_names import is_run_path
from fastssl.engine.trainer import Trainer
from fastssl.evaluation.confidence_intervals import compute_wilson_interval
from fastssl.evaluation.few_shot import evaluate_few_shot
from fastssl.evaluation.segmentation_protocol import SegmentationTask
from fastssl.evaluation.shared_pass import SharedPassExtractor
from fastssl.inference.extractor import FeatureExtractor
from fastssl.models import weights
from fastssl.models.dense_features import has_feature_map
from fastssl.models.split_batch_norm import find_batch_norms
from fastssl.runs.model_metadata import read_model_metadata
from fastssl.runs.run_directory import RunDirectory
from fastssl.runs.scores import Scores
from fastssl.runs.spec import RunSpec
from fastssl.training.feature_retention import MIN_RETENTION, RECALL_TOLERANCE, SAMPLE_SIZE, compute_neighbor_recall
from fastssl_pipelines.grouping.partition import compute_scorable_mask
from fastssl_pipelines.utils.terminal import logger

MAX_LABELED_IMAGES = 2000
MIN_LABELED_IMAGES = 50  # with fewer, only a significant difference in accuracy eliminates a fraction
SHOTS = 10
MAX_MASKED_IMAGES = 100
MIN_MASKED_IMAGES = 10  # with fewer, mIoU eliminates fractions but does not rank them
MIOU_TOLERANCE = 0.5  # in points, the largest accepted decrease from the initial weights


class WeightInterpolator:
    """Loads interpolations of the initial and the trained weights into a copy of the trainer's backbone."""

    def __init__(self, trainer: Trainer, initial_weights: weights.StateDict) -> None:
        self.trainer = trainer
        self.extractor = trainer.make_extractor()
        self.initial_weights = initial_weights
        self.trained_weights = {name: tensor.clone() for name, tensor in self.extractor.backbone.state_dict().items()}

    def load_fraction(self, fraction: float) -> FeatureExtractor:
        """`fraction` is 0 for the initial weights and 1 for the trained ones."""
        state = {
            name: self.initial_weights[name].to(tensor).lerp(tensor, fraction) if tensor.is_floating_point() else tensor
            for name, tensor in self.trained_weights.items()
        }
        self.extractor.backbone.load_state_dict(state)
        if 0 < fraction < 1:  # running statistics are not linear in the weights
            norm_names = list(find_batch_norms(self.trainer.backbone))  # excludes those of --freeze-norms
            self.extractor.calibrate_batch_norms(self.trainer.splits.train, norm_names)
        return self.extractor


def _log_scores(title: str, scores: dict[float, float]) -> None:
    listing = ", ".join(f"{score:.1%} at {fraction:.0%}" for fraction, score in sorted(scores.items()))
    logger.info(f"{title}, by the fraction of the trained weights: {listing}")


def _get_miou_floor(initial_scores: Scores, image_count: int, spec: RunSpec) -> float:
    """Return the lowest acceptable mIoU in percent. On few images, only a significant decrease is rejected."""
    if image_count < MIN_MASKED_IMAGES:
        return initial_scores["miou_interval"][0]
    # A student was fitted to its teacher's features of these images, so their mIoU may overstate that of new images.
    return initial_scores["miou"] - (0 if spec.teachers else MIOU_TOLERANCE)


def _filter_by_scores(interpolator: WeightInterpolator, fractions: Sequence[float]) -> list[float]:
    """Return the fractions that the training labels and masks do not eliminate. Enough of either leave one."""
    trainer, task = interpolator.trainer, None
    if has_feature_map(interpolator.extractor.backbone):
        manifest = trainer.data.dataset.manifest
        task = SegmentationTask.from_subset(manifest, trainer.splits.train, SHOTS, MAX_MASKED_IMAGES)
    images = trainer.splits.train.select_labeled().select_first(MAX_LABELED_IMAGES)
    labels, group_ids = images.labels, images.group_ids
    labeled_count = int(compute_scorable_mask(labels, group_ids).sum()) if len(set(labels)) > 1 else 0
    if not (task or labeled_count):
        return list(fractions)
    accuracies, dense_scores = {}, {}
    for fraction in fractions:
        extractor = SharedPassExtractor(interpolator.load_fraction(fraction))
        if task:
            dense_scores[fraction] = task.compute_scores(extractor.iter_feature_maps)
        if labeled_count:
            result = evaluate_few_shot(extractor.extract_features(images), labels, SHOTS, group_ids=group_ids)
            accuracies[fraction] = round(result.accuracies.mean(), 9)
    criteria = []
    if task:
        metadata = task.get_metadata()
        mious = {fraction: scores["miou"] / 100 for fraction, scores in dense_scores.items()}
        _log_scores(f"{metadata['miou_masks']}-mask mIoU among {metadata['miou_images']:,} training images", mious)
        if 0 in fractions:
            floor = _get_miou_floor(dense_scores[0], metadata["miou_images"], trainer.spec)
            fractions = [fraction for fraction in fractions if dense_scores[fraction]["miou"] >= floor]
        if metadata["miou_images"] >= MIN_MASKED_IMAGES:
            criteria.append(mious)
    if labeled_count:
        _log_scores(f"{SHOTS}-shot accuracy among {labeled_count:,} training images", accuracies)
        if labeled_count >= MIN_LABELED_IMAGES:
            criteria.append(accuracies)
        else:
            lower_bound = compute_wilson_interval(max(accuracies[key] for key in fractions), labeled_count)[0] / 100
            fractions = [fraction for fraction in fractions if accuracies[fraction] >= lower_bound]
    if not criteria:
        return list(fractions)
    return [max(fractions, key=lambda fraction: (sum(scores[fraction] for scores in criteria), fraction))]


def _select_by_initial_neighbors(interpolator: WeightInterpolator, fractions: Sequence[float]) -> float:
    """The largest fraction that retains enough of the initial weights' neighbours, or else the smallest."""
    images = interpolator.trainer.splits.train.select_first(SAMPLE_SIZE)
    initial_features = interpolator.load_fraction(0)(images)
    recalls = {}
    for fraction in sorted(fractions, reverse=True):
        features = interpolator.load_fraction(fraction)(images) if fraction else initial_features
        recalls[fraction] = compute_neighbor_recall(initial_features, features)
        if recalls[fraction] >= MIN_RETENTION:
            break
    _log_scores(f"Initial nearest neighbours retained ({MIN_RETENTION:.0%} are required)", recalls)
    return min(recalls)


def _select_by_teacher_neighbors(interpolator: WeightInterpolator, fractions: Sequence[float]) -> float:
    """The largest fraction that retrieves as many of the teachers' neighbours as any, within the sampling error."""
    images = interpolator.trainer.splits.train.select_first(SAMPLE_SIZE)
    references = [teacher(images) for teacher in interpolator.trainer.teacher_features]
    recalls = {}
    for fraction in fractions:
        features = interpolator.load_fraction(fraction)(images)
        recalls[fraction] = fmean(compute_neighbor_recall(reference, features) for reference in references)
    _log_scores("Teachers' nearest neighbours retrieved", recalls)
    return max(fraction for fraction in fractions if recalls[fraction] >= max(recalls.values()) - RECALL_TOLERANCE)


def _has_reference_teachers(spec: RunSpec) -> bool:
    """A run that trained from scratch is usually worse than pretrained initial weights, so it cannot rank those."""
    configs = [RunDirectory(teacher.name).load_spec().config for teacher in spec.teachers if is_run_path(teacher.name)]
    scratch_count = sum(not config.model.init and not config.distillation.teacher for config in configs)
    init = spec.config.model.init
    is_pretrained = init and not spec.backbone.is_custom_module and read_model_metadata(init) is None
    return len(spec.teachers) > (scratch_count if is_pretrained else 0)


def _select_fraction(interpolator: WeightInterpolator) -> float:
    fractions = sorted(set(interpolator.trainer.config.model.blend))
    if len(fractions) > 1:
        fractions = _filter_by_scores(interpolator, fractions)
    if len(fractions) == 1:
        return fractions[0]
    if _has_reference_teachers(interpolator.trainer.spec):
        return _select_by_teacher_neighbors(interpolator, fractions)
    return _select_by_initial_neighbors(interpolator, fractions)


def interpolate_weights(trainer: Trainer, run: RunDirectory) -> FeatureExtractor:
    """Return the backbone for the best of the --blend fractions."""
    interpolator = WeightInterpolator(trainer, weights.load_weights(run.initial_weights_path))
    fraction = _select_fraction(interpolator)
    if fraction == 0:
        cause = "The --blend selection prefers" if any(trainer.config.model.blend) else "--blend 0 selects"
        logger.info(f"{cause} the initial weights, so the backbone keeps those")
    elif fraction < 1:
        logger.info(f"The backbone is {fraction:.0%} of the way from the initial weights to the trained ones")
    if fraction < 1:
        logger.info(f"For the trained weights: fastssl train --out {shlex.quote(run.location)} --blend 1")
    return interpolator.load_fraction(fraction)
