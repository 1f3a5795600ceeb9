"""Computes the report's data from the feature maps of a few images: predicted masks, PCA images and warp matches."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastssl.evaluation import segmentation
from fastssl.evaluation.confidence_intervals import to_percent
from fastssl.evaluation.segmentation_protocol import SegmentationTask, draw_masks, fit_subset_probe
from fastssl.evaluation.task_protocol import iter_predicted_masks
from fastssl.inference.extractor import FeatureExtractor
from fastssl.models.dense_features import has_feature_map
from fastssl_pipelines.decoding.bands import get_display_channels
from fastssl_pipelines.loaders.builtin import MmapLoader
from fastssl_pipelines.storage.dataset import Manifest
from fastssl_pipelines.storage.splits import Splits, Subset
from fastssl_pipelines.views.correspondence import map_cell_centers
from fastssl_pipelines.views.renderer import Renderer

EXAMPLE_COUNT = 5  # the images that each figure shows
MAX_EXAMPLE_SIZE = 256  # the longer edge, in pixels
MAX_EXAMPLE_ASPECT_RATIO = 2
FITTED_MASK_COUNT = 10
SCORED_MASK_COUNT = 12
CANDIDATE_MASK_COUNT = 200  # of each split, from which the fitted and scored masks are selected
MATCHED_IMAGE_COUNT = 10
WARPS = ((30, 1.0), (-20, 1.25), (45, 0.9), (-35, 1.1), (15, 0.8))  # the angle in degrees, and the scale
MIN_MATCHED_GRID_SIZE = 4  # on a smaller feature map, most cells are within one cell of each other

Arrays = dict[str, Any]
Extractors = Mapping[str, FeatureExtractor]  # by the prefix of their keys in findings.npz
Heads = Mapping[str, nn.Module]  # segmentation heads, by the same prefixes


def _get_example_size(subset: Subset) -> tuple[int, int]:
    """Return the width and height to which all examples are resized."""
    records = subset.reader.get_records(subset.indices)
    edges = np.median([records["width"], records["height"]], 1)
    edges = edges.clip(max=MAX_EXAMPLE_ASPECT_RATIO * edges.min())
    width, height = (edges * min(1, MAX_EXAMPLE_SIZE / edges.max())).round().astype(int).tolist()
    return width, height


def _resize_masks(masks: Sequence[np.ndarray], size: tuple[int, int]) -> np.ndarray:
    return np.stack([cv2.resize(mask, size, interpolation=cv2.INTER_NEAREST_EXACT) for mask in masks])


def _read_example_images(examples: Subset) -> np.ndarray:
    reader, size = examples.reader, _get_example_size(examples)
    images = (
        reader.read_image(index).take(get_display_channels(reader.channel_count), 2) for index in examples.indices
    )
    return np.stack([cv2.resize(image, size, interpolation=cv2.INTER_AREA) for image in images])


def compute_pca_images(maps_by_prefix: Mapping[str, Sequence[Tensor]]) -> Arrays:
    """Return each model's three principal components over all its feature maps, as uint8 RGB [N, H, W, 3].

    The components of later models are rotated towards those of the first, so that their colours are comparable.
    """
    from scipy.linalg import orthogonal_procrustes
    from sklearn.utils.extmath import randomized_svd

    arrays, reference = {}, None
    for prefix, maps in maps_by_prefix.items():
        shape = min(((values.shape[1], values.shape[2]) for values in maps), key=math.prod)
        cells = torch.stack([F.adaptive_avg_pool2d(values, shape) for values in maps]).movedim(1, -1).flatten(0, 2)
        cells = F.normalize(cells.cpu()).nan_to_num()
        components = randomized_svd((cells - cells.mean(0)).numpy(), 3, random_state=0)[0]
        components = np.pad(components, ((0, 0), (0, 3 - components.shape[1])))
        if reference is None:
            reference = components
        else:
            components = components @ orthogonal_procrustes(components, reference)[0]
        low, high = np.percentile(components, (2, 98), 0)
        colors = ((components - low) / np.maximum(high - low, 1e-9)).clip(0, 1)
        arrays[f"{prefix}pca_images"] = (255 * colors).round().astype(np.uint8).reshape(len(maps), *shape, 3)
    return arrays


def _analyze_segmentation(task: SegmentationTask, extractors: Extractors, heads: Heads | None) -> Arrays:
    """Score `heads`, or else a probe that is fitted to the first draw of `task`, on a few images outside that draw."""
    class_count, train = len(task.manifest.mask_classes), task.train._replace(indices=task.draws[0])
    test = task.test.select_by_mask(task.is_scored[0]).select_first(SCORED_MASK_COUNT)
    masks = [test.reader.read_mask(index) for index in test.indices]
    # The examples depend only on the true masks, and cover as many classes as possible.
    rows = draw_masks(np.array([np.isin(np.arange(class_count), mask) for mask in masks]), EXAMPLE_COUNT, 0)
    examples, example_maps = test._replace(indices=test.indices[rows]), {}
    size = _get_example_size(examples)
    arrays: Arrays = {
        "dense_images": _read_example_images(examples),
        "true_masks": _resize_masks([masks[row] for row in rows], size),
        "mask_classes": task.manifest.mask_classes,
        "fitted_mask_count": 0 if heads else len(train.indices),
        "scored_mask_count": len(test.indices),
    }
    for prefix, extractor in extractors.items():
        maps = list(extractor.iter_feature_maps(test))
        if heads:
            predictions = list(iter_predicted_masks(extractor, heads[prefix], test))
        else:
            probe = fit_subset_probe(extractor.iter_feature_maps, train, class_count)
            assert probe  # every mask of a draw has a class
            predictions = [probe.predict_mask(values, mask.shape) for values, mask in zip(maps, masks, strict=True)]
        pairs = zip(masks, predictions, strict=True)
        confusion_matrix = np.sum([segmentation.compute_confusion_matrix(*pair, class_count) for pair in pairs], 0)
        class_iou = segmentation.compute_class_iou(segmentation.count_overlaps(confusion_matrix))
        arrays[f"{prefix}class_iou"] = 100 * class_iou.filled(np.nan)
        arrays[f"{prefix}predicted_masks"] = _resize_masks([predictions[row] for row in rows], size)
        example_maps[prefix] = [maps[row] for row in rows]
    return arrays | compute_pca_images(example_maps)


def _make_warp_matrices(image_count: int) -> Tensor:
    """Return [N, 3, 3], from each image to its warp, in normalised coordinates."""
    matrices = [np.vstack([cv2.getRotationMatrix2D((0, 0), *warp), [0, 0, 1]]) for warp in WARPS]
    return torch.tensor(np.resize(matrices, (image_count, 3, 3)), dtype=torch.float32)


def match_cells(maps: Tensor, warped_maps: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find the nearest neighbour of each cell of `maps` [N, D, H, W] among the cells of its image's `warped_maps`.

    Returns:
        The neighbours' normalised positions [N, H, W, 2], whether each is within one cell of the position that
        `matrices` gives [N, H, W], and whether that position is inside the warped image [N, H, W].
    """
    height, width = shape = maps.shape[2:]
    true_points, is_visible = map_cell_centers(matrices, shape)
    similarities = torch.einsum("ndhw,ndk->nhwk", maps, F.normalize(warped_maps).flatten(2))
    points = map_cell_centers(torch.eye(3), shape)[0].flatten(0, 1)[similarities.argmax(-1)]
    distances = ((points - true_points) * torch.tensor([width, height]) / 2).norm(dim=-1)
    return points, distances <= 1, is_visible


def _analyze_matching(subset: Subset, extractors: Extractors) -> Arrays:
    """Match the centre crops of `subset` with their warps. All `extractors` have the same preprocessing."""
    size, mean, std, *_ = extractors[""].transform.preprocessing
    batch = MmapLoader(subset.reader, torch.device("cpu")).load_batch(subset.indices)
    if len(mean) != subset.reader.channel_count:
        batch = batch.select_rgb_channels(subset.reader.channel_count)
    images = Renderer(size, [0] * len(mean), [1] * len(mean), torch.device("cpu")).render_center_crops(batch)
    matrices = _make_warp_matrices(len(images))
    warped = F.grid_sample(images, map_cell_centers(matrices.inverse(), (size, size))[0], align_corners=False)
    displayed = torch.stack([images, warped])[:, :EXAMPLE_COUNT, get_display_channels(len(mean))]
    arrays: Arrays = {"match_images": (255 * displayed).round().byte().movedim(2, -1).numpy()}
    inputs = (torch.stack([images, warped]) - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    for prefix, extractor in extractors.items():
        maps, warped_maps = (extractor.compute_feature_maps(x.to(extractor.device)).cpu() for x in inputs)
        if min(maps.shape[2:]) < MIN_MATCHED_GRID_SIZE:
            return {}
        points, is_correct, is_visible = match_cells(maps, warped_maps, matrices)
        arrays |= {
            f"{prefix}match_accuracy": to_percent(is_correct[is_visible].float().mean().item()),
            f"{prefix}match_points": points[:EXAMPLE_COUNT].numpy(),
            f"{prefix}match_is_correct": is_correct[:EXAMPLE_COUNT].numpy(),
            "match_is_visible": is_visible[:EXAMPLE_COUNT].numpy(),
        }
    return arrays | {"matched_image_count": len(images)}


def analyze_feature_maps(
    manifest: Manifest, splits: Splits, extractors: Extractors, heads: Heads | None = None
) -> Arrays:
    """Return the arrays of findings.npz that describe feature maps, or nothing if the backbone has none.

    `extractors` maps "" to the final weights, after "start_" to the initial ones if there are any.
    """
    if not has_feature_map(extractors[""].backbone):
        return {}
    candidates = Splits(*(subset.select_masked().select_first(CANDIDATE_MASK_COUNT) for subset in splits))
    task = SegmentationTask.from_splits(manifest, candidates, FITTED_MASK_COUNT)
    if task and task.is_scored[0].any():
        # Cross-validation scores training images, which `heads` were fitted to.
        return _analyze_segmentation(task, extractors, None if task.is_cross_validated else heads)
    subset = splits.evaluation if len(splits.evaluation.indices) >= EXAMPLE_COUNT else splits.train
    examples = subset.select_first(EXAMPLE_COUNT)
    example_maps = {prefix: list(extractor.iter_feature_maps(examples)) for prefix, extractor in extractors.items()}
    arrays = {"dense_images": _read_example_images(examples)} | compute_pca_images(example_maps)
    return arrays | _analyze_matching(subset.select_first(MATCHED_IMAGE_COUNT), extractors)
