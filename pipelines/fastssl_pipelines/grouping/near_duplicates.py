"""Near-duplicate search in O(n log n): random projection trees propose pairs, and `match_signatures` decides.

Each tree splits every node at its own mean, so a cluster of similar images, such as a fixed camera's frames, is divided
as finely as any other data.
"""

import math

import numpy as np

from fastssl_pipelines.grouping.components import merge_groups
from fastssl_pipelines.grouping.signatures import THUMBNAIL_SIZE, YCBCR, match_backgrounds, match_signatures
from fastssl_pipelines.utils.terminal import logger

MIN_TREE_COUNT = 6
MAX_TREE_COUNT = 24  # small data can afford more, which finds more duplicates in a dense cluster
TREE_IMAGE_BUDGET = 200_000
LEAF_SIZE = 8
WINDOW_SIZE = 3  # each image is compared with this many successors in a tree's order
LUMA_FREQUENCY_COUNT = 5  # along each axis
CHROMA_FREQUENCY_COUNT = 2
CHROMA_WEIGHT = 0.15
MAX_FEATURE_DISTANCE = 0.15  # squared, where luma features have unit length
PAIR_BUDGET = 2048  # for each tree
CHUNK_SIZE = 512
MIN_BACKGROUND_COUNT = 4


def _build_dct_basis() -> np.ndarray:
    """Return the matrix from a flat thumbnail to its lowest DCT coefficients: luma without its mean, then chroma."""
    positions = (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE
    cosines = np.cos(np.pi * np.outer(positions, np.arange(LUMA_FREQUENCY_COUNT)))
    cosines /= np.linalg.norm(cosines, axis=0)
    chroma_cosines = cosines[:, :CHROMA_FREQUENCY_COUNT]
    luma = np.kron(np.kron(cosines, cosines)[:, 1:], YCBCR[:1].T)
    chroma = np.kron(np.kron(chroma_cosines, chroma_cosines), YCBCR[1:].T)
    return np.hstack([luma, chroma]).astype(np.float32)


def _compute_features(signatures: np.ndarray) -> np.ndarray:
    """Return float32 [N, 32], which brightness and contrast hardly change."""
    basis = _build_dct_basis()
    features = np.empty((len(signatures), basis.shape[1]), np.float32)
    for start in range(0, len(signatures), CHUNK_SIZE):
        rows = slice(start, start + CHUNK_SIZE)
        features[rows] = signatures[rows, :-1].astype(np.float32) @ basis
    luma, chroma = np.split(features, [LUMA_FREQUENCY_COUNT**2 - 1], 1)
    norms = np.linalg.norm(luma, axis=1, keepdims=True)
    luma /= norms.clip(1)
    # The floor keeps chroma quantization error from dominating in a low-contrast image.
    chroma *= CHROMA_WEIGHT / np.maximum(norms, np.linalg.norm(chroma, axis=1, keepdims=True)).clip(20 * THUMBNAIL_SIZE)
    return features


def _sort_by_random_tree(features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the image indices by leaf of one tree, and within a leaf by one more projection."""
    depth = max(0, math.ceil(math.log2(len(features) / LEAF_SIZE)))
    *projections, last_projection = rng.standard_normal((depth + 1, features.shape[1]), np.float32) @ features.T
    nodes = np.zeros(len(features), np.intp)
    for projection in projections:
        means = np.bincount(nodes, projection) / np.bincount(nodes).clip(1)
        nodes = 2 * nodes + (projection > means[nodes])
    return np.argsort(nodes * (2.0 * abs(last_projection).max().item() + 1) + last_projection)


def _find_candidate_pairs(
    features: np.ndarray, order: np.ndarray, group_ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pair each image with the nearest one of another group in its window, or with all if they fit PAIR_BUDGET.

    Return both indices and the squared feature distance.
    """
    features, group_ids = features.take(order, 0), group_ids[order]
    distances = np.full((WINDOW_SIZE, len(order)), np.inf, np.float32)
    for offset in range(1, WINDOW_SIZE + 1):
        differences = features[offset:] - features[:-offset]
        is_separate = group_ids[offset:] != group_ids[:-offset]
        np.copyto(distances[offset - 1, :-offset], np.einsum("nd,nd->n", differences, differences), where=is_separate)
    is_candidate = distances < MAX_FEATURE_DISTANCE
    if np.count_nonzero(is_candidate) > PAIR_BUDGET:
        is_candidate &= distances == distances.min(0)
    offsets, positions = np.nonzero(is_candidate)
    return order[positions], order[positions + 1 + offsets], distances[offsets, positions]


def find_near_duplicates(signatures: np.ndarray) -> np.ndarray:
    """Return a group id for each row of `signatures`: the lowest index in its component of near-duplicates."""
    group_ids = np.arange(len(signatures))
    if len(signatures) < 2:
        return group_ids
    features = _compute_features(signatures)
    rng = np.random.default_rng(0)
    rejected_distances = np.full(len(signatures), np.inf, np.float32)  # to each image's nearest known non-duplicate
    for _ in range(min(MAX_TREE_COUNT, max(MIN_TREE_COUNT, TREE_IMAGE_BUDGET // len(signatures)))):
        first, second, distances = _find_candidate_pairs(features, _sort_by_random_tree(features, rng), group_ids)
        # Beyond a fixed budget, only pairs well within those distances are tested, which bounds the work in a cluster.
        ratios = (distances + 1e-9) / (np.minimum(rejected_distances[first], rejected_distances[second]) + 1e-9)
        selected = np.argsort(ratios)[: np.count_nonzero(ratios < 0.5) + PAIR_BUDGET]
        first, second, distances = first[selected], second[selected], distances[selected]
        is_match = np.empty(len(first), bool)
        for start in range(0, len(first), CHUNK_SIZE):
            rows = slice(start, start + CHUNK_SIZE)
            is_match[rows] = match_signatures(signatures[first[rows]], signatures[second[rows]])
        group_ids = merge_groups(group_ids, first[is_match], second[is_match])
        for indices in (first, second):
            np.minimum.at(rejected_distances, indices[~is_match], distances[~is_match])
    return group_ids


def _find_background_images(duplicate_ids: np.ndarray, signatures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the components that hold most of a class and are the background of the other classes.

    Such images are a fixed camera's empty frames, or frames whose objects are too small for a signature.
    """
    labeled = np.flatnonzero(labels >= 0)
    pair_codes = labels[labeled].astype(np.int64) * len(labels) + duplicate_ids[labeled]
    pairs, counts = np.unique(pair_codes, return_counts=True)
    pair_labels, component_ids = np.divmod(pairs, len(labels))
    is_majority = (counts >= MIN_BACKGROUND_COUNT) & (2 * counts > np.bincount(labels[labeled])[pair_labels])
    background_ids = []
    for label, component_id in zip(pair_labels[is_majority], component_ids[is_majority], strict=True):
        others = labeled[labels[labeled] != label]
        others = others[:: 1 + len(others) // CHUNK_SIZE]
        if 2 * match_backgrounds(signatures[others], signatures[component_id]).sum() > len(others):
            background_ids.append(component_id)
    return np.isin(duplicate_ids, background_ids)


def merge_near_duplicates(group_ids: np.ndarray, signatures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Merge the groups of near-duplicates, except those that only show a background. Negative `labels` mean none."""
    duplicate_ids = find_near_duplicates(signatures)
    is_background = _find_background_images(duplicate_ids, signatures, labels)
    if is_background.any():
        logger.info(f"{is_background.sum():,} images match only as a background that classes share: not grouping them")
    indices = np.flatnonzero(~is_background)
    return merge_groups(group_ids, indices, duplicate_ids[indices])
