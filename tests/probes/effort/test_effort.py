import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import blobs, trainer
from torch import nn

from datamodules import TensorDataModule
from probes import (
    ClassifierProbe,
    DibsRecorder,
    Levels,
    Member,
    Plateau,
    RegressionProbe,
    VariationalCode,
    dibs,
    feed_forward,
    fit_portions,
    make_bayesian,
    online_code,
    online_code_of,
    surplus,
)
from probes.effort.formulas import dibs_steps, portion_sizes
from probes.effort.variational import BayesianLinear


def test_dibs_on_a_worked_example_with_an_early_stop():
    steps = [1, 2, 4, 8, 16, 32, 63, 125, 250, 500, 1000]
    assert dibs_steps(1000) == steps
    losses = {step: 100 / step for step in range(1, 1001)}
    assert dibs(losses, 1000) == pytest.approx(sum(100 / step for step in steps))
    # Stopped at step 300: the terms of steps 500 and 1000 repeat that of step 250.
    stopped = {step: loss for step, loss in losses.items() if step <= 300}
    assert dibs(stopped, 1000) == pytest.approx(196.875 + 100 / 63 + 0.8 + 3 * 0.4)


def test_the_recorder_measures_the_test_loss_and_changes_no_weight():
    def fit(*callbacks):
        probe = ClassifierProbe(feed_forward([8, 4]))
        trainer(*callbacks).fit(probe, datamodule=data)
        return probe.networks[0]

    data, sparse, dense = blobs(2, standardise=False), DibsRecorder(), DibsRecorder(every_step=True)
    watched, alone = fit(sparse, dense), fit()
    assert torch.equal(watched[0].weight, alone[0].weight)
    assert list(dense.losses[0]) == list(range(1, 37))
    assert sparse.losses[0] == {step: dense.losses[0][step] for step in dibs_steps(36)}
    gold = torch.from_numpy(data.labels["test"])
    nats = nn.functional.cross_entropy(alone(data.vectors["test"]), gold).item()
    assert sparse.losses[0][36] == pytest.approx(nats / math.log(2), rel=1e-5)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**7))
def test_portions_grow_to_the_whole_and_none_is_empty(examples):
    sizes = list(portion_sizes(examples))
    assert sizes == sorted(set(sizes))
    assert (sizes[0] > 0, sizes[-1]) == (True, examples)


def test_the_online_code_on_a_worked_example():
    code = online_code([20, 20, 40], [10, 10])
    assert (code.bits, code.uniform_bits, code.compression) == (40, 80, 2)


def portions_of(data, make_probe, epochs=6):
    return fit_portions(
        make_probe, lambda schedule: trainer(Plateau(), schedule, epochs=epochs), data
    )[1]


def test_a_uniform_predictor_has_a_compression_of_exactly_one():
    class Uniform(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * 0

    portions = portions_of(blobs(3, classes=5), lambda: ClassifierProbe(Uniform(8, 5)), epochs=1)
    code = online_code_of(portions)
    assert code.uniform_bits == pytest.approx(600 * math.log2(5), rel=1e-12)
    assert code.compression == pytest.approx(1, abs=1e-12)
    assert [portion.targets for portion in portions] == [[n] for n in portion_sizes(600)]


@pytest.mark.parametrize(("signal", "least", "most"), [(4, 3, 100), (0, 0.8, 1.01)])
def test_the_online_code_finds_planted_signal_and_nothing_in_noise(signal, least, most):
    portions = portions_of(
        blobs(signal), lambda: ClassifierProbe([Member(feed_forward([8, 4]), lr=0.05)])
    )
    assert least < online_code_of(portions).compression < most


@pytest.mark.parametrize(("signal", "least", "most"), [(3, 1.5, 100), (0, 0.95, 1.01)])
@pytest.mark.slow
def test_so_does_the_code_for_numbers(signal, least, most):
    classes = blobs(0, classes=8)
    numbers = {split: torch.from_numpy(ids).float() for split, ids in classes.labels.items()}
    vectors = {s: matrix + signal * numbers[s][:, None] for s, matrix in classes.vectors.items()}
    labels = {split: values.tolist() for split, values in numbers.items()}
    data = TensorDataModule(vectors, labels, batch_size=50, min_steps=8)
    levels = Levels.spanning(numbers["train"])
    portions = portions_of(
        data, lambda: RegressionProbe([Member(feed_forward([8, 1]), lr=0.2)], levels)
    )
    code = online_code_of(portions)
    assert code.uniform_bits == pytest.approx(600 * 3)
    assert least < code.compression < most


def test_surplus_description_length_on_a_worked_example():
    sizes, losses = [0, 10, 30, 100], [4, 2, 0.4, 0.2]
    assert surplus(sizes, losses, 0.5) == (10 * 3.5 + 20 * 1.5, 30, False)
    assert surplus(sizes, losses, 0.1) == (pytest.approx(39 + 38 + 21), 100, True)


def test_the_divergence_matches_torchs_normal_and_a_sampled_log_uniform():
    layer = BayesianLinear(feed_forward([3, 2])[0], seed=0).double()
    posterior = torch.distributions.Normal(layer.mean, (layer.log_variance / 2).exp())
    weights = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
    draws = torch.randn(400_000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)

    def sampled(log_alpha):
        """KL from a log-uniform prior, which has no constant: it is 0 for an endless variance."""
        scales = 1 + math.exp(log_alpha / 2) * draws
        return (scales.abs().log().mean() - log_alpha / 2 - draws.abs().log().mean()).item()

    for log_alpha in (-9, -1, 3):
        nn.init.constant_(layer.scale_log_variance, log_alpha)
        assert (layer.divergence() - weights).item() / 3 == pytest.approx(
            sampled(log_alpha), abs=0.02
        )


@pytest.mark.parametrize(("signal", "least", "most"), [(4, 3, 100), (0, 0.7, 1)])
@pytest.mark.slow
def test_the_variational_code_finds_planted_signal_and_nothing_in_noise(signal, least, most):
    code, member = VariationalCode(), Member(make_bayesian(feed_forward([8, 4])), lr=0.05)
    fit = trainer(code, epochs=25, limit_val_batches=0)
    fit.fit(ClassifierProbe([member]), datamodule=blobs(signal))
    assert code.model_bits[0] > 0
    assert least < code.uniform_bits[0] / (code.model_bits[0] + code.data_bits[0]) < most
