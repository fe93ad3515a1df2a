"""Every solver ends at the minimum of its module's `losses`, as autograd sees it."""

import math

import pytest
import torch
from scipy import sparse
from synthetic import trainer
from torch import nn

from datamodules import TensorDataModule
from probes import (
    BinaryProbe,
    ClassifierProbe,
    ClassMeans,
    ExactFit,
    Member,
    RegressionProbe,
    feed_forward,
)
from probes.solvers import sparse as sparse_solver

ROWS, DIM, PENALTY = 60, 130, 0.05
# The family, its classes, its outputs, and the unit of a solver's objective in that of its loss.
FAMILIES = {
    "two classes": (ClassifierProbe, 2, 2, math.log(2)),
    "four classes": (ClassifierProbe, 4, 4, math.log(2)),
    "yes or no": (BinaryProbe, 2, 1, math.log(2)),
    "quantity": (RegressionProbe, None, 1, 0.5),
}


def problem(classes, dim=DIM):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(ROWS, dim, generator=generator) + 0.5
    scores = vectors[:, :4] + torch.randn(ROWS, 4, generator=generator)
    return vectors, scores[:, :classes].argmax(1) if classes else scores[:, 0]


def datamodule(vectors, labels):
    names = labels if labels.is_floating_point() else [f"c{label}" for label in labels]
    splits = ("train", "dev", "test")
    return TensorDataModule(
        dict.fromkeys(splits, vectors),
        dict.fromkeys(splits, names),
        batch_size=ROWS,
        min_steps=1,
        standardise=False,
    )


def loss_of(probe, outputs, labels):
    return probe.losses(outputs[None], labels[None], {}).mean[0]


def room_to_improve(objective, *starts):
    """The share of `objective` that torch's L-BFGS still gains, in float64."""
    points = [start.detach().double().clone().requires_grad_() for start in starts]
    optimiser = torch.optim.LBFGS(points, max_iter=200, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (value := objective(*points)).backward()
        return value.detach()

    before = optimiser.step(closure)
    return float(1 - closure() / before)


def assert_is_minimum(objective, weight, bias):
    assert room_to_improve(objective, weight, bias) < 5e-4
    assert room_to_improve(objective, 1.3 * weight, bias) > 2e-3


def penalised(probe, vectors, labels, unit, penalty):
    def objective(weight, bias):
        # Of two logits, the penalty is on their difference, as in logistic regression.
        size = weight.square().sum() * (2 if len(weight) == 2 else 1)
        return (
            unit * loss_of(probe, vectors.double() @ weight.T + bias, labels) + penalty / 2 * size
        )

    return objective


@pytest.mark.parametrize("family", FAMILIES)
def test_adam(family):
    kind, classes, outputs, unit = FAMILIES[family]
    vectors, labels = problem(classes, dim=4)
    probe = kind([Member(feed_forward([4, outputs]), lr=0.1)])
    trainer(epochs=150, limit_val_batches=0).fit(probe, datamodule=datamodule(vectors, labels))
    layer = probe.networks[0][0]
    assert_is_minimum(penalised(probe, vectors, labels, unit, 0), layer.weight, layer.bias)


@pytest.mark.parametrize("family", FAMILIES)
def test_exact(family):
    kind, classes, outputs, unit = FAMILIES[family]
    vectors, labels = problem(classes)
    probe, exact = kind(feed_forward([DIM, outputs])), ExactFit([PENALTY])
    trainer(exact, epochs=0).fit(probe, datamodule=datamodule(vectors, labels))
    layer, [solution] = probe.networks[0][0].requires_grad_(False), exact.solutions
    objective = penalised(probe, vectors, labels, unit, PENALTY)
    assert_is_minimum(objective, layer.weight, layer.bias)
    reached = objective(layer.weight.double(), layer.bias)
    assert solution.objective == pytest.approx(float(reached), rel=1e-3)
    assert solution.dev_loss == pytest.approx(float(loss_of(probe, layer(vectors), labels)), 1e-3)


@pytest.mark.parametrize("family", ["two classes", "yes or no"])
def test_means(family):
    """Along the difference of the means, with a standard normal prior on the slope."""
    kind, classes, outputs, unit = FAMILIES[family]
    vectors, labels = problem(classes, dim=8)
    probe, means = kind(feed_forward([8, outputs])), ClassMeans()
    trainer(means, epochs=0).fit(probe, datamodule=datamodule(vectors, labels))
    logits = probe.networks[0].requires_grad_(False)(vectors)
    odds = (logits.diff() if outputs == 2 else logits).double()
    places = (odds - odds.mean()) / odds.std(correction=0)

    def objective(slope, offset):
        line = slope * places + offset
        line = torch.cat([0 * line, line], 1) if outputs == 2 else line
        return unit * loss_of(probe, line, labels) + slope.square() / ROWS / 2

    assert_is_minimum(objective, odds.std(correction=0), odds.mean())
    assert means.solutions[0].dev_loss == pytest.approx(float(loss_of(probe, logits, labels)), 1e-4)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("family", ["two classes", "four classes", "quantity"])
def test_sparse(family, by_rows, monkeypatch):
    if by_rows:
        monkeypatch.setattr(sparse_solver, "MIN_WEIGHTS_FOR_COEFFICIENTS", 0)
    kind, classes, _, unit = FAMILIES[family]
    vectors, labels = problem(classes)
    matrix, probe = sparse.csr_array(vectors.numpy()), kind(nn.Identity())
    model = sparse_solver.fit_sparse(matrix, labels, matrix, labels, classes, [PENALTY])
    [bias] = model(sparse.csr_array((1, DIM)))
    weight = (model(sparse.eye_array(DIM)) - bias).T.contiguous()
    assert_is_minimum(penalised(probe, vectors, labels, unit, PENALTY), weight, bias)
    reported = float(loss_of(probe, model(matrix), labels))
    assert model.solution.dev_loss == pytest.approx(reported, rel=1e-3)
