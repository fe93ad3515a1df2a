import numpy as np
import pytest
import torch
from concept_erasure import LeaceEraser
from sklearn.covariance import oas
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import layer_norm, one_hot

from probes import Eraser
from probes.erasure import fit_erasers

ORACLE = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-9}


def data(count=5000, dim=12, classes=4, seed=0):
    """Correlated features far from the origin, and classes of unequal size."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    labels = torch.multinomial(torch.arange(1.0, classes + 1), count, True, generator=generator)
    return (normal(count, dim) + normal(classes, dim)[labels]) @ normal(dim, dim) + 30, labels


def class_means(vectors, labels):
    return torch.stack([vectors[labels == label].double().mean(0) for label in labels.unique()])


def test_it_equals_the_authors_eraser_on_new_vectors_too():
    (vectors, labels), (others, _) = data(), data(seed=1)
    eraser = Eraser.fit(vectors, labels)
    oracle = LeaceEraser.fit(vectors, one_hot(labels).double(), **ORACLE)
    assert eraser.rank == 3
    torch.testing.assert_close(eraser(others), oracle(others), atol=1e-8, rtol=0)
    assert (eraser(others) - others).abs().max() > 1


def test_quantities_are_erased_as_the_authors_do_whatever_their_units():
    vectors, _ = data()
    quantities = vectors[:, :2].sin() + vectors[:, 2:4]
    with_constant = torch.cat([quantities * torch.tensor([1e-9, 1e6]), 0.1 + 0 * vectors[:, :1]], 1)
    eraser = Eraser.fit(vectors.numpy(), with_constant.numpy())
    assert eraser.rank == 2
    oracle = LeaceEraser.fit(vectors, quantities, **ORACLE)
    torch.testing.assert_close(eraser(vectors), oracle(vectors), atol=1e-8, rtol=0)


@pytest.mark.parametrize(("count", "dim"), [(1000, 12), (43, 100)])
def test_afterwards_no_linear_probe_beats_the_majority(count, dim):
    vectors, labels = data(count, dim)
    majority = labels.bincount().max().item() / count

    def accuracy(features):
        features = (features - features.mean(0)) / vectors.std(0)
        return LogisticRegression(C=100, max_iter=500).fit(features, labels).score(features, labels)

    names = [f"class {label}" for label in labels]
    assert accuracy(vectors) > majority + 0.3
    erased = Eraser.fit(vectors, names)(vectors)
    assert accuracy(erased) <= majority
    assert class_means(erased, labels).std(0).max() < 1e-10


def test_few_vectors_shrink_the_covariance():
    vectors, labels = data(59, 12, classes=2)
    first, second = class_means(vectors, labels).numpy()
    reads = np.linalg.solve(oas(vectors.numpy())[0], second - first)
    found = Eraser.fit(vectors, labels).reads[0].numpy()
    assert np.abs(found / np.linalg.norm(found)) == pytest.approx(
        np.abs(reads / np.linalg.norm(reads))
    )
    vectors, labels = data(60, 12, classes=2)
    oracle = LeaceEraser.fit(vectors, one_hot(labels).double(), **ORACLE)
    torch.testing.assert_close(Eraser.fit(vectors, labels)(vectors), oracle(vectors))


def test_the_rounding_of_a_layer_norm_is_not_read_as_a_feature():
    vectors, labels = data()
    normed = layer_norm(vectors.float(), [12]) + 20
    eraser = Eraser.fit(normed, labels)
    assert class_means(eraser(normed), labels).std(0).max() < 1e-5
    # A small step off the plane must stay small.
    assert (eraser(normed + 1e-3) - eraser(normed)).abs().max() < 2e-3


def test_only_the_given_rows_are_read():
    vectors, labels = data()
    rows = torch.arange(0, 5000, 2)
    vectors[1::2] = torch.nan
    [eraser] = fit_erasers(vectors, [labels[rows]], rows)
    torch.testing.assert_close(vars(eraser), vars(Eraser.fit(vectors[rows], labels[rows])))


def test_constant_vectors_have_nothing_to_erase_and_types_are_kept():
    eraser, vectors = Eraser.fit(torch.full((9, 3), 0.1), [0, 1, 2] * 3), torch.rand(2, 5, 3)
    assert eraser.rank == 0
    assert torch.equal(eraser(vectors.bfloat16()), vectors.bfloat16())


@pytest.mark.parametrize(
    ("vectors", "labels", "message"),
    [
        (torch.rand(4, 2), [0, 1, 0], "4 vectors, and labels \\[3\\]"),
        (torch.rand(4), [0, 1, 0, 1], "Expected floats"),
        (torch.rand(2, 2) / 0, [0, 1], "vectors hold NaN"),
        (torch.rand(2, 2), [0.5, float("nan")], "labels hold NaN"),
    ],
)
def test_bad_input_is_refused(vectors, labels, message):
    with pytest.raises(ValueError, match=message):
        Eraser.fit(vectors, labels)


@pytest.mark.cuda
def test_a_gpu_finds_the_same_eraser():
    vectors, labels = data()
    erased = Eraser.fit(vectors.cuda(), labels.cuda())(vectors.cuda())
    torch.testing.assert_close(erased.cpu(), Eraser.fit(vectors, labels)(vectors))
