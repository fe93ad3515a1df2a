import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import normalize
from torch.nn import functional

from probes.solvers import sparse as solver
from probes.solvers.sparse import fit_sparse

COUNT = 300


def documents(outputs):
    """Rows of unit norm with a few common columns and many rare ones, and scores that they set."""
    random = np.random.default_rng(0)
    matrix = sparse.csr_matrix(normalize(random.random((500, 800)) < 3 / np.arange(4, 804)))
    return matrix, matrix @ random.normal(size=(800, outputs))


def fit(matrix, labels, *options):
    return fit_sparse(matrix[:COUNT], labels[:COUNT], matrix[COUNT:], labels[COUNT:], *options)


@pytest.mark.parametrize("classes", [2, 4])
def test_classes_reach_the_optimum(classes):
    matrix, scores = documents(classes)
    labels = scores.argmax(1)
    model = fit(matrix, labels, classes)
    solution, train = model.solution, (matrix[:COUNT], labels[:COUNT])

    def optimum(penalty):
        oracle = LogisticRegression(C=1 / (penalty * COUNT), tol=1e-9, max_iter=999).fit(*train)
        size = penalty / 2 * (oracle.coef_**2).sum()
        return log_loss(train[1], oracle.predict_proba(train[0])) + size

    assert solution.objective == pytest.approx(optimum(solution.penalty), abs=1e-4)
    assert solution.objective != pytest.approx(optimum(2 * solution.penalty), abs=1e-3)
    nats = functional.cross_entropy(model(matrix[COUNT:]), torch.from_numpy(labels[COUNT:]))
    assert solution.dev_loss == pytest.approx(float(nats) / np.log(2), rel=1e-4)
    assert solution.dev_loss < 0.8 * np.log2(classes)


def test_quantities_are_ridge():
    matrix, scores = documents(1)
    targets = 2000 + 10 * scores[:, 0]
    model = fit(matrix, targets, None, [1, 0.001])
    oracle = Ridge(alpha=0.001 * COUNT).fit(matrix[:COUNT].toarray(), targets[:COUNT])
    assert model.solution.penalty == 0.001
    assert model(matrix).numpy() == pytest.approx(oracle.predict(matrix)[:, None], abs=0.1)


def test_missing_targets_and_unseen_classes():
    matrix, scores = documents(2)
    labels = scores.argmax(1)
    labels[::2], labels[-1] = -1, 3
    model = fit(matrix, labels, 3, [0.01])
    without = fit_sparse(
        matrix[1:COUNT:2], labels[1:COUNT:2], matrix[COUNT:], labels[COUNT:], 3, [0.01]
    )
    assert model.solution == without.solution
    assert 0 < model(matrix).softmax(1)[:, 2].mean() < 0.01


def test_a_matrix_too_large_to_be_dense():
    size, labels = 200_000, np.arange(200_000) % 2
    matrix = sparse.csr_array((np.ones(size), (np.arange(size), labels)), shape=(size, size))
    model = fit_sparse(matrix, labels, matrix[:10], labels[:10], 2, [0.01])
    assert (model(matrix).argmax(1).numpy() == labels).all()


def test_labels_must_match_the_rows():
    matrix, scores = documents(1)
    with pytest.raises(ValueError, match="500 rows for 3 labels"):
        fit_sparse(matrix, scores[:3, 0], matrix, scores[:, 0])


@pytest.mark.parametrize("classes", [None, 2, 70])
def test_solving_for_the_rows_coefficients_gives_the_same_model(classes, monkeypatch):
    matrix, scores = documents(classes or 1)
    labels = scores.argmax(1) if classes else scores[:, 0]
    by_weights = fit(matrix, labels, classes)
    monkeypatch.setattr(solver, "MIN_WEIGHTS_FOR_COEFFICIENTS", 0)
    by_rows = fit(matrix, labels, classes)
    assert by_rows.fit.weights.shape[1] == 2 * COUNT
    assert by_rows.solution.penalty == by_weights.solution.penalty
    assert by_rows.solution.objective == pytest.approx(by_weights.solution.objective, rel=1e-4)
    torch.testing.assert_close(by_rows(matrix), by_weights(matrix), atol=0.02, rtol=0)
    assert by_rows(matrix).std(0).mean() > 0.1


def test_many_classes_never_hold_a_weight_for_each_column():
    classes, columns, labels, passes = 300, 100_000, np.arange(600) % 300, []
    matrix = sparse.csr_array((np.ones(600), (np.arange(600), 7 * labels)), shape=(600, columns))
    model = fit_sparse(matrix, labels, matrix, labels, classes, [1e-4], lambda: passes.append(1))
    assert (model(matrix).argmax(1).numpy() == labels).all()
    assert model.solution.converged
    assert model.fit.weights.numel() < classes * columns / 50
    assert passes
