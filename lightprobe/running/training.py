"""Training the probes of several cells together, fold by fold and then on all the rows."""

import math
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lightning.pytorch.utilities.exceptions import SIGTERMException

from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.fitting.fit import Fitter, Probe
from lightprobe.fitting.resume import KeptFits
from lightprobe.fitting.solvers import median_penalty
from lightprobe.fitting.thresholds import add_recalls
from lightprobe.outcome import Outcome
from lightprobe.running.cell_run import TEXT_ONLY, CellRun, Outcomes, saved_probe
from lightprobe.running.progress import Log, watching
from lightprobe.scores.base import Score
from lightprobe.tasks.base import TrainedTask
from lightprobe_core.errors import UserError
from probes.effort.formulas import portion_sizes


def fit_count(fitter: Fitter) -> int:
    scores = _scores_for(fitter).values()
    portions = (
        len(portion_sizes(len(fitter.data.cuts))) if any(s.needs_portions for s in scores) else 1
    )
    return portions + sum(score.further_fits for score in scores)


def fit_and_score(fitter: Fitter, probes: Sequence[Probe]) -> Sequence[Outcome]:
    config = fitter.task.config
    scores = {name: kind(config) for name, kind in _scores_for(fitter).items()}
    callbacks = [callback for score in scores.values() for callback in score.callbacks()]
    fit = fitter.fit(probes, callbacks, any(score.needs_portions for score in scores.values()))
    for name, score in scores.items():
        measured = list(score.measure(fit))
        if len(measured) != len(probes):
            raise UserError(
                f"scores: {name} gave {len(measured)} outcomes for {len(probes)} probes."
            )
        for outcome, own in zip(fit.outcomes, measured, strict=True):
            _check(name, score, own, outcome)
            outcome.add(own)
    for outcome in fit.outcomes:
        if not all(map(math.isfinite, [*outcome.metrics.values(), *outcome.training.values()])):
            outcome.flags.add("diverged")
    return fit.outcomes


def _scores_for(fitter: Fitter) -> dict[str, type[Score]]:
    """A final fit has no test rows left to score."""
    scores = {} if fitter.earlier else registry.scores_of(fitter.task.config.scores)
    skips_effort = fitter.task.refits and fitter.fold > 0
    return {name: x for name, x in scores.items() if not (skips_effort and x.measures_effort)}


def _check(name: str, score: Score, measured: Outcome, earlier: Outcome) -> None:
    """An undeclared metric would pass for one where higher is better."""
    for metric, value in measured.metrics.items():
        if metric not in (declared.name for declared in score.metrics):
            raise UserError(f"scores: {name} gave {metric!r}, which its `metrics` do not declare.")
        if metric in earlier.metrics:
            raise UserError(f"scores: {name} gave {metric!r}, which this run has already.")
        if not isinstance(value, int | float):
            raise UserError(f"scores: {name} must give {metric!r} as a float, not {value!r}.")


# A member's weights, their gradients, Adam's two moments and the best weights so far.
COPIES_OF_WEIGHTS = 5


class CellProbes(NamedTuple):
    config: Config
    probes: Mapping[str | None, Probe]
    """By control, None being the real thing. Each stands for one probe for every head."""

    @classmethod
    def reading(
        cls,
        config: Config,
        sources: Mapping[str | None, Mapping[int, int]],
        embeddings: Mapping[str | None, int],
    ) -> "CellProbes":
        """The mappings are by twin, and `sources` then by layer. Other controls change labels."""
        probes = {
            control: Probe(
                source=[*own.values()][-1],
                blended=tuple(own.values()) if len(own) > 1 else (),
                blended_layers=tuple(own) if len(own) > 1 else (),
                labels="" if control == twin else str(control),
                lr=config.trainer.lr,
                weight_decay=config.probe.weight_decay,
                embeddings=embeddings.get(twin),
            )
            for control in (None, *config.controls)
            for twin in [control if control in sources else None]
            for own in [sources[twin]]
        }
        return cls(config, probes)


def train_cells(
    task: TrainedTask[ProbeDataModule],
    sources: Sequence[Source],
    cells: Sequence[CellProbes],
    logs: Sequence[Log] = (),
    kept: KeptFits | None = None,
) -> list[CellRun]:
    """The cells differ only in what a `Probe` holds, and so share their batches."""
    controls = sorted({probe.labels for cell in cells for probe in cell.probes.values()} - {""})
    training, runs = _Training(task, cells, logs, kept or KeptFits()), [CellRun() for _ in cells]
    config, first = task.config, None
    for fold, data in enumerate(task.folds(sources, controls)):
        data.setup()
        if task.refits:
            first, data = first or data, data.without_other_tests()
        saves = fold == 0 and config.trainer.save_probe and not task.refits
        intervenes = fold == 0 and bool(config.interventions)
        by_cell, leaks = training.fit(data, keeps_networks=saves or intervenes), task.leaks(data)
        for run, cell, outcomes in zip(runs, cells, by_cell, strict=True):
            run.add_fold(task, data, cell.probes[None].source, outcomes, leaks)
            if saves or intervenes:
                probe = saved_probe(cell.config, task, data, cell.probes[None], sources, outcomes)
                run.probe, run.first_probe = probe if saves else None, probe
    if first is None:
        return runs
    for folds in (*training.outcomes.values(), *training.text_only.values()):
        add_recalls(folds, config.data.false_positive_rate)
    if config.trainer.save_probe or first.other_tests:
        data = task.final_fold(first, registry.solver_of(config.probe.solver).needs_dev)
        data.setup()
        by_cell = training.fit(data, keeps_networks=config.trainer.save_probe, is_final=True)
        leaks = task.leaks(data)
        for run, cell, outcomes in zip(runs, cells, by_cell, strict=True):
            run.add_final(task, data, outcomes, leaks)
            if config.trainer.save_probe:
                run.probe = saved_probe(
                    cell.config, task, data, cell.probes[None], sources, outcomes
                )
    return runs


@dataclass
class _Training:
    """Fits all the cells' probes to one fold after another, and remembers how each did."""

    task: TrainedTask[ProbeDataModule]
    cells: Sequence[CellProbes]
    logs: Sequence[Log]
    kept: KeptFits
    fold: int = 0
    outcomes: dict[Probe, list[Outcome]] = field(default_factory=dict)
    text_only: dict[int, list[Outcome]] = field(default_factory=dict)
    """By probe or by head, then by fold."""

    def fit(
        self, data: ProbeDataModule, *, keeps_networks: bool, is_final: bool = False
    ) -> list[Outcomes]:
        """By cell. A final fit with no transfer test leaves out the controls and the baseline."""
        has_rivals = not is_final or bool(data.other_tests)
        by_cell = [
            {
                (control, head): replace(probe, head=index)
                for control, probe in cell.probes.items()
                if has_rivals or control is None
                for index, head in enumerate(data.heads)
            }
            for cell in self.cells
        ]
        saved = {own[None, head] for own in by_cell for head in data.heads if keeps_networks}
        found = dict[Probe, Outcome]()
        for fitter, bank in self._banks(data, {p for own in by_cell for p in own.values()}):
            fitter = replace(fitter, earlier=self.outcomes) if is_final else fitter
            listeners, kept = (
                zip(by_cell, self.logs, strict=False),
                self.kept.part(self.fold, repr(bank)),
            )
            with watching(fitter, bank, fit_count(fitter), listeners) as watch, _signals():
                measured = fit_and_score(replace(fitter, watch=watch, kept=kept), bank)
            for probe, outcome in zip(bank, measured, strict=True):
                outcome.trim(keep_network=probe in saved, keep_states=self.task.pools_folds)
                found[probe] = outcome
                self.outcomes.setdefault(probe, []).append(outcome)
        rivals = (
            self._text_only(data, is_final) if has_rivals and self.task.config.text_only else {}
        )
        self.fold += 1
        return [{key: found[probe] for key, probe in own.items()} | rivals for own in by_cell]

    def _banks(
        self, data: ProbeDataModule, wanted: Iterable[Probe]
    ) -> Iterator[tuple[Fitter, list[Probe]]]:
        """For the heads that share a target, as few equal banks as fit the memory budget."""
        task = self.task
        targets = [task.probe_target.of_head(head) for head in range(len(data.heads))]
        for target in (own for head, own in enumerate(targets) if own not in targets[:head]):
            fitter = Fitter(task, target, data, self.fold)
            probes = sorted(probe for probe in wanted if targets[probe.head] == target)
            weights = fitter.member(probes[0]).network.parameters()
            needed = COPIES_OF_WEIGHTS * sum(own.nbytes for own in weights if own.requires_grad)
            most = max(int(task.config.trainer.bank_memory_gb * 1e9 // max(needed, 1)), 1)
            count = -(-len(probes) // most)
            for n in range(count):
                yield fitter, probes[n * len(probes) // count : (n + 1) * len(probes) // count]

    def _text_only(self, data: ProbeDataModule, is_final: bool) -> Outcomes:
        """One for each head serves all the cells."""
        penalties = list(map(median_penalty, self.text_only.values())) if is_final else []
        found: Outcomes = {}
        for head, fit in enumerate(self.task.text_only_fits(data, penalties)):
            fitter = Fitter(self.task, self.task.probe_target.of_head(head), data, self.fold)
            folds = self.text_only.setdefault(head, [])
            outcome = fitter.test_rival(fit.outputs, head, folds if is_final else ())
            outcome.training["penalty"] = fit.penalty
            folds.append(outcome)
            found[TEXT_ONLY, data.heads[head]] = outcome
        return found


@contextmanager
def _signals() -> Iterator[None]:
    """Let SIGTERM and Ctrl-C end a fit as they end any other code."""
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would report success.
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            # Lightning exits instead, and leaves Ctrl-C ignored: a notebook could not go on.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise stop.__context__ from None
        raise
