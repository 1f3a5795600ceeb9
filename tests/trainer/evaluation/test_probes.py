import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from fastssl.evaluation import probes
from fastssl.inference.extractor import compute_effective_rank


def make_clusters(count, feature_dim=30):
    labels = torch.arange(count + 500) % 5
    features = (0.4 * torch.randn(5, feature_dim)[labels] + torch.randn(len(labels), feature_dim)) @ torch.randn(
        feature_dim, feature_dim
    )
    return features[:count], labels[:count], features[count:]


@pytest.mark.parametrize(("count", "neighbor_count"), [(1000, 10), (5000, 25), (37, 6), (45_000, 200)])
def test_knn_matches_scikit_learn(count, neighbor_count):
    features, labels, queries = make_clusters(count)
    reference = KNeighborsClassifier(
        neighbor_count, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1)
    )
    assert (
        probes.predict_knn(features, labels, queries, 5).tolist()
        == reference.fit(features, labels).predict(queries).tolist()
    )


@pytest.mark.parametrize("penalty", [1e-1, 1e-4])
def test_the_linear_probe_matches_scikit_learn(monkeypatch, penalty):
    monkeypatch.setattr(probes, "PENALTIES", (penalty,))
    features, labels, queries = make_clusters(2000)
    scaler = StandardScaler().fit(features.double())
    reference = LogisticRegression(alpha=2000 * penalty, max_iter=5000, tol=1e-8).fit(
        scaler.transform(features.double()), labels
    )
    agreement = probes.predict_lbfgs(features, labels, queries, 5).numpy() == reference.predict(
        scaler.transform(queries.double())
    )
    assert agreement.mean() > 0.98


def test_the_adam_probe_matches_scikit_learn():
    features, labels, queries = make_clusters(640)
    # Without hidden layers this is the same classifier. Its weights exist only after the first step.
    reference = MLPClassifier(
        (), alpha=0, batch_size=64, learning_rate_init=3e-4, max_iter=1, shuffle=True, random_state=0
    )
    reference.partial_fit(features[:64], labels[:64], classes=range(5))
    for weights in (*reference.coefs_, *reference.intercepts_):
        weights[:] = 0
    for _ in range(200):
        reference.partial_fit(features, labels)
    assert (probes.predict_adam(features, labels, queries, 5).numpy() == reference.predict(queries)).mean() > 0.97


def test_constant_features_and_a_single_image_are_classified():
    labels = (torch.arange(20) > 3).long()
    assert probes.predict_lbfgs(torch.ones(20, 4), labels, torch.ones(2, 4), 2).tolist() == [1, 1]
    assert probes.predict_lbfgs(torch.randn(1, 4), torch.tensor([0]), torch.randn(1, 4), 1).tolist() == [0]


def test_effective_rank_counts_directions():
    assert compute_effective_rank(torch.randn(5000, 3) @ torch.eye(3, 40) + 5) == pytest.approx(3, abs=0.01)
    assert compute_effective_rank(torch.ones(9, 4)) == 0
