import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from fastssl.inference import neighbors


@pytest.mark.parametrize("is_tiled", [False, True], ids=["chunks", "tiles"])
@pytest.mark.parametrize(
    ("query_count", "bank_size", "neighbor_count"), [(700, 0, 5), (301, 0, 400), (2, 0, 1), (5, 650, 3), (330, 2, 5)]
)
def test_the_search_matches_scikit_learn(query_count, bank_size, neighbor_count, is_tiled, device, monkeypatch):
    monkeypatch.setattr(neighbors, "TILE_SIZE", 300)
    monkeypatch.setattr(neighbors, "SIMILARITY_CHUNK_SIZE", 2000)
    monkeypatch.setattr(neighbors, "MIN_TILED_PAIR_COUNT", 0 if is_tiled else np.inf)
    queries, bank = (neighbors.normalize_rows_(torch.randn(count, 12)) for count in (query_count, bank_size))
    result = neighbors.find_neighbors(queries.to(device), neighbor_count, bank.to(device) if bank_size else None)
    similarities, indices = (tensor.cpu() for tensor in result)
    candidates = bank if bank_size else queries
    oracle = NearestNeighbors(metric="cosine").fit(candidates)
    distances, _ = oracle.kneighbors(queries if bank_size else None, min(neighbor_count, bank_size or query_count - 1))
    np.testing.assert_allclose(similarities, 1 - distances, atol=1e-5)
    np.testing.assert_allclose(torch.einsum("nd,nkd->nk", queries, candidates[indices]), 1 - distances, atol=1e-5)
    assert all(len(set(row)) == len(row) for row in indices.tolist())


def test_query_count_limits_the_queries_and_not_the_bank():
    vectors = neighbors.normalize_rows_(torch.randn(50, 12))
    expected = neighbors.find_neighbors(vectors, 4).indices[:7]
    assert torch.equal(neighbors.find_neighbors(vectors, 4, query_count=7).indices, expected)
