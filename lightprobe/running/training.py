"""Training the probes of several cells together, fold by fold and then on all the rows.

For each fold, the probes are cut into banks. A `Fitter` fits each, and the scores measure it.
"""

import math
import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.nn.functional import one_hot

from datamodules.base import ProbeDataModule
from datamodules.stratifying import numbered
from datamodules.vectors.sources import Source
from lightprobe.config import registry
from lightprobe.config.schema import Config
from lightprobe.fitting.fit import Fit, Fitter, Probe
from lightprobe.fitting.resume import SavedFits
from lightprobe.fitting.solvers import median_penalty
from lightprobe.fitting.thresholds import add_recalls
from lightprobe.outcome import Outcome
from lightprobe.running.cell_run import CellRun, Outcomes, saved_probe
from lightprobe.running.progress import Listener, Log, showing_progress
from lightprobe.scores.base import Score
from lightprobe.tasks.base import RivalBaseline, TrainedTask
from lightprobe_core.errors import UserError
from probes.effort.formulas import portion_sizes
from probes.solvers.left_out import left_out_loss, left_out_source_loss

# A member's weights, their gradients, Adam's two moments and the best weights so far.
COPIES_OF_WEIGHTS = 5
# A larger fold has enough dev rows, and its eigendecompositions would be slow.
MAX_LEFT_OUT_ROWS = 2000


class CellProbes(NamedTuple):
    config: Config
    probes: Mapping[str | None, Probe]
    """By control, None being the real thing. Each stands for one probe for every subtask."""

    @classmethod
    def of(
        cls,
        config: Config,
        sources: Mapping[str | None, Mapping[int, int]],
        embeddings: Mapping[str | None, int],
    ) -> "CellProbes":
        """The mappings are by twin, and `sources` then by layer. Other controls change labels."""
        probes = {}
        for control in (None, *config.controls):
            twin = control if control in sources else None
            by_layer = sources[twin]
            probes[control] = Probe(
                source=[*by_layer.values()][-1],
                mixed=tuple(by_layer.values()) if len(by_layer) > 1 else (),
                mixed_layers=tuple(by_layer) if len(by_layer) > 1 else (),
                labels="" if control == twin else str(control),
                lr=config.trainer.lr,
                weight_decay=config.probe.weight_decay,
                embeddings=embeddings.get(twin),
            )
        return cls(config, probes)


def train_cells(
    task: TrainedTask[ProbeDataModule],
    sources: Sequence[Source],
    cells: Sequence[CellProbes],
    logs: Sequence[Log] = (),
    saved: SavedFits | None = None,
) -> list[CellRun]:
    """The cells differ only in what a `Probe` holds, and so share their batches."""
    controls = sorted({probe.labels for cell in cells for probe in cell.probes.values()} - {""})
    baselines = [
        task.rival_baselines(sources[cell.probes[None].source] if sources else None)
        for cell in cells
    ]
    training = _Training(task, cells, baselines, logs, saved or SavedFits())
    runs = [CellRun() for _ in cells]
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
    of_baselines = [folds for by_subtask in training.rivals.values() for folds in by_subtask]
    for folds in (*training.outcomes.values(), *of_baselines):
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
    baselines: Sequence[Sequence[RivalBaseline[ProbeDataModule]]]
    """By cell."""
    logs: Sequence[Log]
    saved: SavedFits
    fold: int = 0
    outcomes: dict[Probe, list[Outcome]] = field(default_factory=dict)
    """By probe, then by fold."""
    rivals: dict[RivalBaseline[ProbeDataModule], list[list[Outcome]]] = field(default_factory=dict)
    """By baseline, then by subtask, then by fold."""

    def fit(
        self, data: ProbeDataModule, *, keeps_networks: bool, is_final: bool = False
    ) -> list[Outcomes]:
        """By cell. A final fit with no transfer test leaves out the controls and baselines."""
        has_rivals = not is_final or bool(data.other_tests)
        by_cell = [
            {
                (control, subtask): replace(probe, subtask=index)
                for control, probe in cell.probes.items()
                if has_rivals or control is None
                for index, subtask in enumerate(data.subtasks)
            }
            for cell in self.cells
        ]
        real = {probes[None, subtask] for probes in by_cell for subtask in data.subtasks}
        wanted = {probe for probes in by_cell for probe in probes.values()}
        listeners = list(zip(by_cell, self.logs, strict=False))
        for fitter, bank in self._banks(data, wanted, is_final):
            for probe, outcome in zip(bank, _fit_and_score(fitter, bank, listeners), strict=True):
                outcome.trim(keeps_networks and probe in real, keep_states=self.task.pools_folds)
                self.outcomes.setdefault(probe, []).append(outcome)
        baselines = self.baselines if has_rivals else [() for _ in self.cells]
        distinct = dict.fromkeys(baseline for of_cell in baselines for baseline in of_cell)
        tested = {baseline: self._test(baseline, data, is_final) for baseline in distinct}
        if self.task.refits and not is_final:
            outcomes = {probe: self.outcomes[probe][-1] for probe in real}
            _add_left_out_losses(self.task, data, outcomes)
        self.fold += 1
        return [
            {key: self.outcomes[probe][-1] for key, probe in probes.items()}
            | {key: outcome for baseline in of_cell for key, outcome in tested[baseline].items()}
            for probes, of_cell in zip(by_cell, baselines, strict=True)
        ]

    def _banks(
        self, data: ProbeDataModule, wanted: Iterable[Probe], is_final: bool
    ) -> Iterator[tuple[Fitter, list[Probe]]]:
        """For the subtasks that share a target, as few equal banks as fit the memory budget."""
        task, earlier = self.task, self.outcomes if is_final else {}
        targets = [task.probe_target.of_subtask(subtask) for subtask in range(len(data.subtasks))]
        for subtask, target in enumerate(targets):
            if target in targets[:subtask]:
                continue
            fitter = Fitter(task, target, data, self.fold, earlier=earlier)
            probes = sorted(probe for probe in wanted if targets[probe.subtask] == target)
            weights = fitter.member(probes[0]).network.parameters()
            needed = COPIES_OF_WEIGHTS * sum(part.nbytes for part in weights if part.requires_grad)
            most = max(int(task.config.trainer.bank_memory_gb * 1e9 // max(needed, 1)), 1)
            count = math.ceil(len(probes) / most)
            for n in range(count):
                bank = probes[n * len(probes) // count : (n + 1) * len(probes) // count]
                yield replace(fitter, saved=self.saved.part(self.fold, repr(bank))), bank

    def _test(
        self, baseline: RivalBaseline[ProbeDataModule], data: ProbeDataModule, is_final: bool
    ) -> Outcomes:
        earlier = self.rivals.setdefault(baseline, [[] for _ in data.subtasks])
        has_penalties = is_final and "penalty" in earlier[0][0].training
        penalties = list(map(median_penalty, earlier)) if has_penalties else []
        found: Outcomes = {}
        for subtask, fit in enumerate(baseline.fits(data, penalties)):
            fitter = Fitter(self.task, self.task.probe_target.of_subtask(subtask), data, self.fold)
            outcome = fitter.test_rival(fit.outputs, subtask, earlier[subtask] if is_final else ())
            if fit.penalty is not None:
                outcome.training["penalty"] = fit.penalty
            earlier[subtask].append(outcome)
            found[baseline.name, data.subtasks[subtask]] = outcome
        return found


def _fit_and_score(
    fitter: Fitter, probes: Sequence[Probe], listeners: Sequence[Listener]
) -> Sequence[Outcome]:
    """Fit one bank as often as the config's scores ask, and have each of them measure it."""
    scores = _scores_for(fitter)
    recorders = [callback for score in scores.values() for callback in score.callbacks()]
    in_portions = any(score.needs_portions for score in scores.values())
    fits = len(portion_sizes(len(fitter.data.cuts))) if in_portions else 1
    fits += sum(score.further_fits for score in scores.values())
    with showing_progress(fitter, probes, fits, listeners) as progress, _signals():
        fit = replace(fitter, progress=progress).fit(probes, recorders, in_portions)
        for name, score in scores.items():
            _add_score(name, score, fit)
    for outcome in fit.outcomes:
        if not all(map(math.isfinite, [*outcome.metrics.values(), *outcome.training.values()])):
            outcome.flags.add("diverged")
    return fit.outcomes


def _scores_for(fitter: Fitter) -> dict[str, Score]:
    if fitter.earlier:  # A final fit has no test rows left to score.
        return {}
    config, skips_effort = fitter.task.config, fitter.task.refits and fitter.fold > 0
    return {
        name: score(config)
        for name, score in registry.scores_of(config.scores).items()
        if not (skips_effort and score.measures_effort)
    }


def _add_score(name: str, score: Score, fit: Fit) -> None:
    """A score may be a user's. An undeclared metric would pass for one where higher is better."""
    measured, declared = list(score.measure(fit)), {metric.name for metric in score.metrics}
    if len(measured) != len(fit.probes):
        raise UserError(
            f"scores: {name} gave {len(measured)} outcomes for {len(fit.probes)} probes."
        )
    for outcome, added in zip(fit.outcomes, measured, strict=True):
        for metric, value in added.metrics.items():
            gave = f"scores: {name} gave {metric!r}"
            if metric not in declared:
                raise UserError(f"{gave}, which its `metrics` do not declare.")
            if metric in outcome.metrics:
                raise UserError(f"{gave}, which this run has already.")
            if not isinstance(value, int | float):
                raise UserError(f"scores: {name} must give {metric!r} as a float, not {value!r}.")
        outcome.add(added)


def _add_left_out_losses(
    task: TrainedTask[ProbeDataModule], data: ProbeDataModule, outcomes: Mapping[Probe, Outcome]
) -> None:
    """Score each layer on a fold's training and dev rows together. The fold chooses by this.

    A small fold's dev loss rests on too few rows, and no dev loss says what holds on a new source.
    """
    config, splits = task.config, ("train", "dev")
    train, dev = (data.splits[split] for split in splits)
    if len(task.held_out_sources) > 2 and not registry.probe_entry(config.probe.kind).pools_tokens:
        groups = numbered(source for split in splits for source in task.sources_of(data, split))
        by_rank = len(data.classes) == 2 and config.headline in ("auto", "auroc")
        loss = partial(left_out_source_loss, most_rows=MAX_LEFT_OUT_ROWS, by_rank=by_rank)
    elif config.probe.kind == "linear" and len(train) + len(dev) <= MAX_LEFT_OUT_ROWS:
        assert train.groups is not None
        assert dev.groups is not None
        groups = np.concatenate([train.groups, dev.groups + train.group_count])
        loss = partial(left_out_loss)
    else:
        return
    for probe, outcome in outcomes.items():
        if probe.mixed:
            continue
        vectors = torch.cat([part.vectors.matrices[probe.source][:].cpu() for part in (train, dev)])
        if data.statistics:
            vectors /= data.statistics.deviation[probe.source]
        parts = [data.real_labels(split, probe.subtask) for split in splits]
        labels = torch.from_numpy(np.concatenate(parts))
        targets = one_hot(labels.long()) if data.classes else labels[:, None]
        outcome.training["left_out_loss"] = loss(
            *(part.to(data.device) for part in (vectors, targets, torch.from_numpy(groups)))
        )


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
