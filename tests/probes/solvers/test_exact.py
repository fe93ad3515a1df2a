import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from synthetic import CPU, blobs, trainer
from torch import nn
from torch.nn import functional

from datamodules import ProbeDataModule
from datamodules.vectors.examples import Examples, SharedPairs
from probes import BinaryProbe, ClassifierProbe, Member, ProbeBank, RegressionProbe, fit_portions
from probes.effort.portions import online_code_of
from probes.networks.layers import feed_forward, fixed_readout
from probes.solvers.exact import ExactFit
from probes.solvers.linear import descent, lbfgs


class Data(ProbeDataModule):
    """features: [sources, items, dim]. labels: [sets, items]. The first `count` items train."""

    def __init__(self, features, labels, count, pairs=None, **options):
        super().__init__(**{"accelerator": "cpu", "standardise": False} | options)
        self.features, self.labels, self.size, self.pairs = features, labels, count, pairs

    def build(self):
        items = np.arange(self.labels.shape[1])
        self.fit_statistics(self.features, items[: self.size])
        kind, rows = (Examples, items) if self.pairs is None else (SharedPairs, self.pairs)
        vectors, labels = self.vectors_of(self.features), self.labels.numpy()
        train, dev = (
            kind(vectors, rows[part], labels[:, part], np.ones_like(part))
            for part in np.split(items, [self.size])
        )
        return {"train": train, "dev": dev, "test": dev}


def problem(count, dim, classes=None, noise=1.0, seed=0):
    """Correlated features [count + 300, dim], and classes or else quantities that follow them."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    hidden = normal(count + 300, 6)
    features = hidden @ normal(6, dim) / 3 + normal(count + 300, dim) / 2
    scores = hidden[:, : classes or 1] + noise * normal(count + 300, classes or 1) / 2
    return features, scores.argmax(1) if classes else scores[:, 0]


def solve(bank, data, penalties=None, device=CPU, **options):
    exact = ExactFit(penalties, **options)
    trainer(exact, epochs=0, device=device).fit(bank, datamodule=data)
    return exact.solutions


def logistic_objective(weights, bias, features, labels, penalty):
    weights, bias = torch.as_tensor(weights).double(), torch.as_tensor(bias).double()
    logits = features.double() @ weights.T + bias
    if len(weights) == 1:
        logits = functional.pad(logits, (1, 0))
    return float(functional.cross_entropy(logits, labels) + penalty / 2 * weights.square().sum())


def logistic_optimum(features, labels, penalty):
    features = features.double() - features.double().mean(0)
    model = LogisticRegression(C=1 / (penalty * len(labels)), solver="newton-cg", tol=1e-8)
    model.fit(features.numpy(), labels.numpy())
    return logistic_objective(model.coef_, model.intercept_, features, labels, penalty)


def reached(layer, features, labels, penalty):
    weights, bias = layer.weight.detach(), layer.bias.detach()
    if len(weights) == 2:
        weights, bias = weights.diff(dim=0), bias.diff()
    return logistic_objective(weights, bias, features, labels, penalty)


def awkward(features):
    """Far from 0, on many scales, and with a constant feature and a repeated one."""
    features = features * torch.logspace(-1, 2, features.shape[1]) + 500
    features[:, 0], features[:, 1] = 3.7, features[:, -1]
    return features


@pytest.mark.parametrize("penalty", [0.1, 1e-4])
@pytest.mark.parametrize("change", [torch.clone, awkward])
@pytest.mark.parametrize(("count", "dim"), [(400, 20), (60, 150)])
@pytest.mark.parametrize(("kind", "outputs"), [(BinaryProbe, 1), (ClassifierProbe, 2), (None, 4)])
def test_logistic_reaches_the_optimum(kind, outputs, count, dim, change, penalty):
    features, labels = problem(count, dim, max(outputs, 2))
    features, network = change(features), feed_forward([dim, outputs])
    train = (features[:count], labels[:count], penalty)
    optimum = logistic_optimum(*train)
    assert reached(network[0], *train) > optimum + 0.01

    bank, data = (kind or ClassifierProbe)(network), Data(features[None], labels[None], count)
    [solution] = solve(bank, data, [penalty])
    assert solution.converged
    assert reached(network[0], *train) == pytest.approx(optimum, abs=2e-4)
    assert solution.objective == pytest.approx(optimum, abs=2e-4)
    measured = float(bank.measure(data.val_dataloader()).mean)
    assert solution.dev_loss == pytest.approx(measured, rel=1e-3)


@pytest.mark.parametrize("change", [torch.clone, awkward])
@pytest.mark.parametrize("classes", [2, 4])
def test_many_rows_reach_the_optimum_through_their_hessians(classes, change, monkeypatch):
    made, make = [], descent.hessian_factors
    monkeypatch.setattr(
        descent, "hessian_factors", lambda *arguments: made.append(1) or make(*arguments)
    )
    features, labels = problem(4200, 12, classes, noise=0.2)
    features, network = change(features), feed_forward([12, classes])
    data = Data(features[None], labels[None], 4200)
    [solution] = solve(ClassifierProbe(network), data, [100, 10, 1e-4])
    train = (features[:4200], labels[:4200], 1e-4)
    assert (len(made), solution.converged) == (2, True)
    assert reached(network[0], *train) == pytest.approx(logistic_optimum(*train), abs=1e-4)


def test_a_wide_model():
    features, labels = problem(80, 4096, 2)
    network = feed_forward([4096, 2])
    [solution] = solve(ClassifierProbe(network), Data(features[None], labels[None], 80))
    train = (features[:80], labels[:80], solution.penalty)
    assert reached(network[0], *train) == pytest.approx(logistic_optimum(*train), abs=2e-4)
    assert solution.dev_loss < 0.8


@pytest.mark.parametrize("change", [torch.clone, awkward])
@pytest.mark.parametrize(("count", "dim"), [(400, 20), (60, 150)])
def test_ridge_is_scikit_learns_with_one_decomposition(count, dim, change, monkeypatch):
    features, targets = problem(count, dim)
    features, targets = change(features), torch.stack([2000 + 30 * targets, -targets.square()])
    scaled = nn.Sequential(
        feed_forward([dim, 1]), fixed_readout(torch.tensor([[30.0]]), torch.tensor([1990.0]))
    )
    bank = RegressionProbe([Member(scaled), Member(feed_forward([dim, 1]), labels=1)])
    calls, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: calls.append(gram) or eigh(gram))
    data = Data(features[None], targets, count)
    solutions = solve(bank, data, [10, 0.1, 0.001])
    assert [len(gram) for gram in calls] == [min(count, dim)]

    measured, x = bank.measure(data.val_dataloader()).mean, features.double().numpy()
    for y, solution, loss in zip(targets.double().numpy(), solutions, measured, strict=True):
        models = {p: Ridge(alpha=p * count).fit(x[:count], y[:count]) for p, _ in solution.path}
        errors = {p: (model.predict(x) - y) ** 2 for p, model in models.items()}
        expected = {p: error[count:].mean() for p, error in errors.items()}
        assert dict(solution.path) == pytest.approx(expected, rel=1e-3)
        assert solution.penalty == min(expected, key=expected.get)
        assert solution.dev_loss == pytest.approx(float(loss), rel=1e-3)
        size = solution.penalty * (models[solution.penalty].coef_ ** 2).sum()
        optimum = (errors[solution.penalty][:count].mean() + size) / 2
        assert solution.objective == pytest.approx(optimum, rel=1e-4)


def test_a_constant_quantity():
    features, _ = problem(50, 5)
    readout = fixed_readout(torch.zeros(1, 1), torch.tensor([7.0]))
    bank = RegressionProbe(nn.Sequential(feed_forward([5, 1]), readout))
    solve(bank, Data(features[None], torch.full((1, 350), 7.0), 50))
    assert (bank(features[None]) == 7).all()


@pytest.mark.parametrize(("classes", "width"), [(5, 3), (5, 12), (2, 4)])
def test_class_vectors(classes, width):
    features, labels = problem(300, 10, classes)
    vectors = 3 * torch.randn(classes, width, generator=torch.Generator().manual_seed(1))
    network = nn.Sequential(feed_forward([10, width]), fixed_readout(vectors)).double()
    layer = network[0][0]

    def objective():
        network.zero_grad()
        logits = network(features[:300].to(layer.weight.dtype))
        value = functional.cross_entropy(logits, labels[:300]) + 0.025 * layer.weight.square().sum()
        value.backward()
        return value.detach()

    options = {"max_iter": 500, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS(layer.parameters(), **options).step(objective)
    optimum = float(objective())
    nn.init.ones_(layer.weight)
    assert objective() > optimum + 0.01
    bank, data = ClassifierProbe(network.float()), Data(features[None], labels[None], 300)
    [solution] = solve(bank, data, [0.05])
    assert [solution.objective, float(objective())] == pytest.approx([optimum] * 2, abs=1e-4)


def mixed_bank(count, **options):
    """Two sources, and label sets that lack different targets. The last lacks them all."""
    (first, labels), (second, others) = problem(count, 8, 3), problem(count, 8, 3, seed=1)
    labels = torch.stack([labels, others, labels, torch.full_like(labels, -1)])
    labels[1, ::3], labels[2, 1::2], labels[0, -20:] = -1, -1, 3
    readers = [(0, 0), (1, 1), ((1, 0), 2), (0, 2), (0, 3)]
    members = [Member(feed_forward([8 * np.size(s), 3]), s, labelling) for s, labelling in readers]
    return ClassifierProbe(members), Data(torch.stack([first, second]), labels, count, **options)


def test_each_member_has_its_own_source_and_targets():
    bank, data = mixed_bank(200)
    solutions = solve(bank, data)
    for member, solution in zip(bank.members[:-1], solutions, strict=False):
        labels = data.labels[member.labels, :200]
        features = member.read(data.features)[:200]
        train = (features[labels >= 0], labels[labels >= 0], solution.penalty)
        optimum = logistic_optimum(*train)
        assert reached(member.network[0], *train) == pytest.approx(optimum, abs=1e-4)
    measured = bank.measure(data.val_dataloader()).mean.tolist()
    assert [solution.dev_loss for solution in solutions] == pytest.approx(measured, rel=1e-5)
    assert not bank.networks[-1](data.features[0]).any()


def test_pairs_are_joined():
    features, _ = problem(0, 4)
    pairs = np.random.default_rng(0).integers(300, size=(500, 2))
    joined = features[pairs].flatten(1)
    labels = (joined[:, 0] > joined[:, 5]).long()
    network = feed_forward([8, 1])
    solve(BinaryProbe(network), Data(features[None], labels[None], 300, pairs), [0.01])
    train = (joined[:300], labels[:300], 0.01)
    assert reached(network[0], *train) == pytest.approx(logistic_optimum(*train), abs=1e-4)


def regression_bank(count, **options):
    features, targets = problem(count, 8)
    data = Data(features[None], targets[None], count, **options)
    return RegressionProbe(feed_forward([8, 1])), data


@pytest.mark.parametrize("make", [mixed_bank, regression_bank])
def test_streaming_changes_no_bit(make, monkeypatch):
    reads, batch = [], Examples.batch
    monkeypatch.setattr(Examples, "batch", lambda *given: reads.append(1) or batch(*given))
    results, counts = [], []
    for memory in (
        None,
        300_000,
        0,
    ):  # Room for all members, for one or two at a time, and for none.
        reads.clear()
        bank, data = make(4200)
        solutions = solve(bank, data, [0.1, 0.001], memory=memory)
        results.append((solutions, [weights.tolist() for weights in bank.parameters()]))
        counts.append(len(reads))
    assert results[0] == results[1] == results[2]
    assert counts[0] == 7 < counts[2]


def test_the_search_widens_only_at_an_end_and_stops():
    def search(features, labels):
        data = Data(features[None], labels[None], 200, standardise=True)
        [solution] = solve(BinaryProbe(feed_forward([features.shape[1], 1])), data)
        assert solution.converged
        assert (solution.penalty, solution.dev_loss) == min(
            solution.path, key=lambda point: point[1]
        )
        return solution.penalty, [penalty for penalty, _ in solution.path]

    features, labels = problem(200, 20, 2)
    assert search(features, labels)[1] == pytest.approx(np.logspace(1, -3.5, 10))
    separable = features + 10 * labels[:, None]
    best, tried = search(separable, labels)
    assert best == tried[-1] == pytest.approx(10**-6.5)
    reversed_on_dev = torch.cat([labels[:200], 1 - labels[200:]])
    best, tried = search(features, reversed_on_dev)
    assert best == tried[0] == pytest.approx(1e4)


def test_the_search_follows_the_scale_of_the_features():
    features, labels = problem(200, 20, 3)
    small, large = (
        solve(ClassifierProbe(feed_forward([20, 3])), Data(scaled[None], labels[None], 200))[0]
        for scaled in (features / 100, features * 100)
    )
    assert large.penalty == pytest.approx(small.penalty * 1e8)
    assert large.dev_loss == pytest.approx(small.dev_loss, abs=1e-3)


def test_hopeless_penalties_are_left_out():
    features, labels = problem(60, 100, 6, noise=3)
    data, penalties = Data(features[None], labels[None], 60), np.logspace(1, -6, 8).tolist()

    def search(some):
        return solve(ClassifierProbe(feed_forward([100, 6])), data, some)[0]

    together, alone = search(penalties), [search([penalty]) for penalty in penalties]
    assert len(together.path) < len(penalties)
    assert together.penalty == min(alone, key=lambda solution: solution.dev_loss).penalty


def dev_bits(features, labels, count, penalties):
    """By penalty, at scikit-learn's optimum."""
    features, found = features.double().numpy(), {}
    for penalty in penalties:
        model = LogisticRegression(C=1 / (penalty * count), solver="newton-cg", tol=1e-8)
        chances = model.fit(features[:count], labels[:count]).predict_proba(features[count:])
        found[penalty] = log_loss(labels[count:], chances) / math.log(2)
    return found


def test_a_dev_loss_that_rises_and_falls_again_is_followed():
    random, penalties = np.random.default_rng(0), np.logspace(1, -6, 15).tolist()
    labels = torch.arange(240) % 2
    # A loud feature that misleads on dev is learnt first, and a faint one that holds only later.
    sides = labels.numpy() - 0.5
    loud = sides * np.where(np.arange(240) < 200, 1, -0.1) + 1.2 * random.normal(size=240)
    features = torch.from_numpy(np.column_stack([loud, sides / 100])).float()
    expected = dev_bits(features, labels, 200, penalties)
    assert max(expected.values()) > 1.05 * expected[10] > 2 * min(expected.values())
    data = Data(features[None], labels[None], 200)
    [solution] = solve(BinaryProbe(feed_forward([2, 1])), data, penalties)
    assert solution.penalty == min(expected, key=expected.get)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("dev", [20, 150])
@pytest.mark.slow
def test_layers_that_are_solved_together_each_find_their_own_best(dev, classes):
    features, labels = (part[: 150 + dev] for part in problem(150, 90, classes))
    noise = torch.randn(4, *features.shape, generator=torch.Generator().manual_seed(1))
    layers = torch.tensor([0, 0.1, 1, 10]).view(-1, 1, 1) * (features + noise / 2)
    bank = ClassifierProbe([Member(feed_forward([90, classes]), n) for n in (0, 1, 2, 2, 3)])
    penalties = np.logspace(2, -4, 7).tolist()
    solutions = solve(bank, Data(layers, labels[None], 150), penalties)
    assert len({solution.penalty for solution in solutions[1:]}) == 3
    for member, solution in zip(bank.members, solutions, strict=True):
        expected = dev_bits(layers[member.source], labels, 150, penalties)
        assert expected[solution.penalty] == pytest.approx(min(expected.values()), abs=1e-4)
        train = (layers[member.source, :150], labels[:150], solution.penalty)
        optimum = logistic_optimum(*train)
        assert reached(member.network[0], *train) == pytest.approx(optimum, abs=1e-4)


def test_a_fit_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(lbfgs, "MAX_PASSES", 2)
    assert not solve(*mixed_bank(200), [0.001])[0].converged


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("portion", [1, 2, 4])
def test_tiny_portions_leave_every_class_a_chance(portion, classes):
    data = blobs(3, classes=classes, accelerator="cpu")
    data.portion, bank = portion, ClassifierProbe(feed_forward([8, classes]))
    [solution] = solve(bank, data)
    assert solution.converged
    [batch] = data.block(0, portion)
    counts = batch["labels"][0].bincount(minlength=classes).clamp(min=0.5)
    frequencies = counts / counts.sum()
    assert solution.dev_loss < -frequencies[data.labels["dev"]].log2().mean() + 0.01
    if portion == 1:
        assert torch.allclose(bank(torch.ones(1, 1, 8)).softmax(-1), frequencies, atol=0.01)


@pytest.mark.parametrize("signal", [0, 3])
def test_the_online_code_of_skewed_noise_is_that_of_its_frequencies(signal):
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(1300, generator=generator) < 0.05).long()
    features = torch.randn(1300, 50, generator=generator)
    features[:, :4] += signal * labels[:, None]
    _, portions = fit_portions(
        lambda: ClassifierProbe(feed_forward([50, 2])),
        lambda schedule: trainer(ExactFit(), schedule, epochs=0),
        Data(features[None], labels[None], 1000),
    )
    share = labels[:1000].double().mean()
    entropy = -1000 * float(share * share.log2() + (1 - share) * (1 - share).log2())
    ratio = online_code_of(portions).bits / entropy
    assert ratio < 0.5 if signal else 0.98 < ratio < 1.1


class OtherProbe(ProbeBank):
    losses = make_metrics = predict = score = None


@pytest.mark.parametrize(
    "bank",
    [
        ClassifierProbe(feed_forward([8, 5, 4])),
        ClassifierProbe(feed_forward([8, 4], bottleneck=2)),
        ClassifierProbe(nn.Linear(8, 4, bias=False)),
        OtherProbe(feed_forward([8, 4])),
    ],
)
def test_other_probes_are_refused(bank):
    with pytest.raises(ValueError, match="needs Adam"):
        solve(bank, blobs(1))


@pytest.mark.parametrize("penalties", [[], [0], [1, -1], [math.nan], [math.inf]])
def test_bad_penalties_are_refused(penalties):
    with pytest.raises(ValueError, match="above 0"):
        ExactFit(penalties)


def test_features_that_are_not_finite_are_refused():
    bank, data = regression_bank(20)
    data.features[0, 3, 3] = math.nan
    with pytest.raises(ValueError, match="NaN"):
        solve(bank, data)


@pytest.mark.cuda
@pytest.mark.parametrize("memory", [None, 0])
@pytest.mark.parametrize("make", [mixed_bank, regression_bank])
def test_a_gpu_agrees_with_the_cpu(make, memory):
    expected = solve(*make(4200), [0.1, 0.001])
    on_gpu = make(4200, accelerator="cuda")
    found = solve(*on_gpu, [0.1, 0.001], torch.device("cuda"), memory=memory)
    for solution, other in zip(found, expected, strict=True):
        assert solution.objective == pytest.approx(other.objective, abs=1e-4)
        assert solution.dev_loss == pytest.approx(other.dev_loss, abs=2e-3)
