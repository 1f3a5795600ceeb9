"""Connected components, and the splits and folds that respect them."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score

from fastssl_pipelines.grouping.components import merge_groups, merge_shared_keys
from fastssl_pipelines.grouping.partition import assign_folds, select_holdout, select_last_groups


@pytest.mark.parametrize("edge_count", [0, 200, 450])
def test_components_match_scipy(edge_count):
    first, second = np.random.default_rng(0).integers(500, size=(2, edge_count))
    graph = coo_array((np.ones(edge_count), (first, second)), shape=(500, 500))
    expected = connected_components(graph, directed=False)[1]
    assert adjusted_rand_score(expected, merge_groups(np.arange(500), first, second)) == 1


def test_shared_keys_are_transitive():
    keys = [("patient=1",), (), ("lesion=7",), ("patient=1", "lesion=7"), ("patient=2",)]
    assert merge_shared_keys(np.arange(5), keys).tolist() == [0, 1, 0, 0, 4]


@pytest.mark.parametrize("seed", range(3))
def test_uneven_groups_with_mixed_labels_stay_whole(seed):
    rng = np.random.default_rng(seed)
    group_ids = rng.permutation(np.repeat(np.arange(201), [300, *rng.integers(1, 10, 200)]))
    labels = (group_ids + (rng.random(len(group_ids)) < 0.2)) % 3
    folds = assign_folds(labels, group_ids)
    masks = select_holdout(labels, group_ids, 0.1), select_last_groups(group_ids, len(labels) // 10)
    for assignment in (folds, *masks):
        assert len(set(zip(group_ids, assignment, strict=True))) == 201
    assert np.bincount(folds).min() > 0.1 * len(labels)
    assert all(0.08 < mask.mean() < 0.12 and len(set(labels[mask])) == 3 for mask in masks)


def test_two_groups_give_a_holdout_only_if_they_share_a_class():
    group_ids = np.repeat([0, 1], 4)
    assert not select_holdout(group_ids, group_ids, 0.1).any()
    assert select_holdout(np.array([0, 0, 0, 1, 1, 1, 1, 0]), group_ids, 0.1).sum() == 4
