"""The exact solver against a scikit-learn loop, on the same splits. Run it on an idle machine.

pip install -e ".[dev]"
LIGHTPROBE_DATA=folder python benchmarks/solvers.py

The folder holds truth/cities.csv and places/world_place.csv.gz. Both sides start from vectors in
memory, and end with the penalty that is best on dev. Extraction is not timed.

It also sets the test scores of `exact` beside scikit-learn's at its optimum, on the same penalties,
and fails if `exact` is behind by more than `SCORE_TOLERANCE`.
"""

import argparse
from collections.abc import Callable, Sequence
from importlib.metadata import version
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, log_loss, mean_squared_error, r2_score
from solver_cases import Arrays, cities, quality_cases, upos
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]
from timing import speed_up, timed
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

import probes
from backbones.lightning_setup import quiet_trainer
from lightprobe_core.progress import console
from probes.solvers.exact import ExactFit

OBJECTIVE_TOLERANCE = 0.001
# In bits. scikit-learn's default tolerance stops far enough from the optimum to move dev loss.
DEV_TOLERANCE = 0.01
SCORE_TOLERANCE = 0.001


def half_decades(exponent: float, count: int) -> list[float]:
    return [10 ** (exponent - step / 2) for step in range(count)]


class Answer(NamedTuple):
    """For one source. Dev loss is in bits, or is the squared error."""

    penalty: float
    dev_losses: dict[float, float]
    models: dict[float, tuple[np.ndarray, np.ndarray]]
    """By penalty, weights [outputs, dim] and bias [outputs]. Two classes have one output."""

    @property
    def dev_loss(self) -> float:
        return self.dev_losses[self.penalty]

    def outputs(self, rows: np.ndarray, penalty: float) -> np.ndarray:
        weights, bias = self.models[penalty]
        return rows @ weights.T + bias

    def objective(self, rows: np.ndarray, labels: np.ndarray, penalty: float) -> float:
        """A classifier's, from its weights alone."""
        nats = cross_entropy(logits_of(self.outputs(rows, penalty)), torch.from_numpy(labels))
        return float(nats + penalty / 2 * np.square(self.models[penalty][0]).sum())


def logits_of(outputs: np.ndarray) -> Tensor:
    return pad(torch.from_numpy(outputs).double(), (int(outputs.shape[1] == 1), 0))


def ours(data: Arrays, penalties: Sequence[float] | None) -> list[Answer]:
    sources, _, dim = data.vectors["train"].shape
    outputs = 1 if data.is_quantity else int(data.labels["train"].max()) + 1
    members = [probes.Member(probes.feed_forward([dim, outputs]), n) for n in range(sources)]
    bank = (probes.RegressionProbe if data.is_quantity else probes.ClassifierProbe)(members)
    exact = ExactFit(penalties)
    quiet_trainer(data.device, max_epochs=0, callbacks=[exact]).fit(bank, datamodule=data)
    answers = []
    for network, solution in zip(bank.networks, exact.solutions, strict=True):
        assert solution.penalty is not None
        weights, bias = (part.numpy(force=True) for part in network.parameters())
        model = (np.diff(weights, axis=0), np.diff(bias)) if outputs == 2 else (weights, bias)
        answers.append(Answer(solution.penalty, dict(solution.path), {solution.penalty: model}))
    return answers


def loop(
    data: Arrays,
    source: int,
    penalties: Sequence[float],
    *,
    warm: bool = False,
    strict: bool = False,
) -> Answer:
    """What a user would write: every penalty, in float32, to the default tolerance.

    `strict` goes on to the optimum, in float64: the default can misjudge two close penalties.
    """
    dtype, tolerance = (np.float64, 1e-8) if strict else (np.float32, 1e-4)
    train, dev = (np.asarray(data.standardised(split, source), dtype) for split in ("train", "dev"))
    labels, dev_labels = data.labels["train"], data.labels["dev"]
    models, losses = {}, {}
    logistic = LogisticRegression(tol=tolerance, max_iter=5000, warm_start=warm)
    for penalty in penalties:
        if data.is_quantity:
            model = Ridge(alpha=penalty * len(train)).fit(train, labels)
            losses[penalty] = mean_squared_error(dev_labels, model.predict(dev))
        else:
            model = logistic.set_params(C=1 / (penalty * len(train))).fit(train, labels)
            losses[penalty] = log_loss(dev_labels, model.predict_proba(dev)) / np.log(2)
        models[penalty] = (np.array(model.coef_, ndmin=2), np.array(model.intercept_, ndmin=1))
    return Answer(min(losses, key=losses.__getitem__), losses, models)


def gaps(data: Arrays, source: int, found: Answer, other: Answer) -> tuple[float, float]:
    """Ours less theirs: the objective at our penalty, and the best dev loss."""
    train = (data.standardised("train", source), data.labels["train"], found.penalty)
    return found.objective(*train) - other.objective(*train), found.dev_loss - other.dev_loss


class Row(NamedTuple):
    title: str
    data: Callable[[], Arrays]
    penalties: list[float]
    target: float


ROWS = {
    "cities": Row("cities.csv: 31 layers × 10 penalties", cities, half_decades(1, 10), 8),
    "upos": Row("UPOS on all of EWT, 8 penalties", upos, half_decades(-1.5, 8), 5),
}


def race(row: Row, repeats: int, warm: bool) -> list[str]:
    """Print one row, and return what failed. The sides take turns, each turn giving one ratio."""
    data, seconds, ratios = row.data(), [], []
    sources = range(len(data.vectors["train"]))
    for _ in range(repeats):
        took, found = timed(lambda: ours(data, row.penalties))
        rival, others = timed(lambda: [loop(data, n, row.penalties, warm=warm) for n in sources])
        seconds.append(took)
        ratios.append(rival / took)
    objective, dev = np.abs([gaps(data, n, found[n], others[n]) for n in sources]).max(0)
    solved = sum(len(answer.dev_losses) for answer in found)
    print(
        f"| {row.title} | {speed_up(ratios)} "
        f"| {row.target} | {median(seconds):.2f} | {solved} of {len(found) * len(row.penalties)} "
        f"| {objective:.0e} | {dev:.0e} |",
        flush=True,
    )
    agree = objective <= OBJECTIVE_TOLERANCE and dev <= DEV_TOLERANCE
    return [] if agree else [f"{row.title}: the answers differ."]


def quality() -> list[str]:
    """Print test scores after the automatic search, and scikit-learn's on the same penalties."""
    print("\n| Case | Score | exact | scikit-learn | Penalties | Objective, ours less theirs |")
    print("| --- " * 6 + "|")
    failures = []
    for title, data in quality_cases():
        [found] = ours(data, None)
        # The loop also gets the weaker penalties that the search may have left out.
        weakest = np.log10(min(found.dev_losses))
        other = loop(data, 0, [*found.dev_losses, *half_decades(weakest - 0.5, 4)], strict=True)
        rows, gold = data.standardised("test", 0), data.labels["test"]
        outputs = [answer.outputs(rows, answer.penalty) for answer in (found, other)]
        if data.is_quantity:
            name, scores, gap = "R2", [r2_score(gold, part) for part in outputs], 0.0
        else:
            scores = [accuracy_score(gold, logits_of(part).argmax(1)) for part in outputs]
            name, gap = "Accuracy", gaps(data, 0, found, other)[0]
        print(
            f"| {title} | {name} | {scores[0]:.4f} | {scores[1]:.4f} "
            f"| {found.penalty:.1g}; {other.penalty:.1g} "
            f"| {'-' if data.is_quantity else format(gap, '.0e')} |",
            flush=True,
        )
        if not (scores[0] >= scores[1] - SCORE_TOLERANCE and gap <= OBJECTIVE_TOLERANCE):
            failures.append(f"{title}: worse than scikit-learn.")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = [*ROWS, "quality"]
    parser.add_argument("--rows", nargs="+", choices=parts, default=parts)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm-start", action="store_true", help="for scikit-learn's loop too")
    # numpy and scipy each bring a pool of BLAS threads. With two, they can slow the loop tenfold.
    parser.add_argument("--threads", type=int, default=1, help="for both sides (default: 1)")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    console.quiet = True

    threads, failures = args.threads, []
    torch.set_num_threads(threads)
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {threads} threads")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "scikit-learn")))
    with threadpool_limits(threads):
        if rows := [ROWS[name] for name in args.rows if name in ROWS]:
            print("\n| Work | Speed-up | Target | Seconds | Solved | Objective gap | Dev gap |")
            print("| --- " * 7 + "|")
        for row in rows:
            failures += race(row, args.repeats, args.warm_start)
        if "quality" in args.rows:
            failures += quality()
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
