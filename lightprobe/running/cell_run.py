"""Everything that running one cell produced: gathered fold by fold, then written to its folder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

import torch

from datamodules.base import ProbeDataModule
from datamodules.splitting import TRANSFER
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.fitting.fit import Probe
from lightprobe.inference.from_config import describe_probe, mean_difference
from lightprobe.inference.networks import Network
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.interventions.base import Measured
from lightprobe.outcome import Leak, Outcome, Record
from lightprobe.store import files
from lightprobe.store.result import Result
from lightprobe.tasks.base import TrainedTask
from lightprobe_core.storage import value_digest
from probes.networks.layers import fixed_readout

Outcomes = dict[tuple[str | None, str], Outcome]
"""One cell's in one fold, by control and subtask."""


@dataclass
class CellRun:
    outcomes: dict[str | None, list[dict[str, Outcome]]] = field(default_factory=dict)
    """By control, None being the real probe, then by fold, then by subtask. A rival baseline
    counts as a control."""
    final: Outcomes = field(default_factory=dict)
    """Of the fit to all the rows, where there is one."""
    counts: Counter[str] = field(default_factory=Counter)
    test_sets: list[str] = field(default_factory=list)
    """A digest for each fold. Two cells with the same can be compared in pairs."""
    transfer_sets: dict[str, str] = field(default_factory=dict)
    """Likewise, for each transfer test."""
    predictions: list[Record] = field(default_factory=list)
    transfer_predictions: list[Record] = field(default_factory=list)
    leaks: list[Mapping[str, Leak]] = field(default_factory=list)
    """By fold, then by test split."""
    classes: Sequence[str] = ()
    probe: SavedProbe | None = None
    """The one to save."""
    first_probe: SavedProbe | None = None
    """The first fold's, which interventions test on that fold's test rows."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    interventions: dict[str, Measured] = field(default_factory=dict)

    @property
    def diverged(self) -> bool:
        folds = (fold for folds in self.outcomes.values() for fold in folds)
        outcomes = [outcome for fold in folds for outcome in fold.values()]
        return any("diverged" in outcome.flags for outcome in [*outcomes, *self.final.values()])

    def add_fold(
        self,
        task: TrainedTask[ProbeDataModule],
        data: ProbeDataModule,
        source: int,
        outcomes: Outcomes,
        leaks: Mapping[str, Leak],
    ) -> None:
        fold = len(self.test_sets)
        for control in dict.fromkeys(control for control, _ in outcomes):
            by_subtask = {subtask: outcomes[control, subtask] for subtask in data.subtasks}
            self.outcomes.setdefault(control, []).append(by_subtask)
        real = self.outcomes[None][fold]
        if not self.diverged:
            lines = [
                *task.records_of(
                    data, "test", {subtask: real[subtask].predictions for subtask in real}
                )
            ]
            self.predictions += (
                [{"fold": fold, **line} for line in lines] if task.has_folds else lines
            )
            for split in task.self_transfers:
                self.transfer_predictions += [
                    {"test": split, "fold": fold, **line} for line in lines
                ]
                self.counts[f"{split}_examples"] += len(lines)
        self._add_transfers(task, data, outcomes)
        self.test_sets.append(_digest_of_test(data, "test"))
        self.leaks.append(leaks)
        self.counts.update(data.counts)
        if fold == 0:
            self.counts += data.source_counts[source] if data.source_counts else Counter()
            self.device, self.classes = data.device, data.classes

    def add_final(
        self,
        task: TrainedTask[ProbeDataModule],
        data: ProbeDataModule,
        outcomes: Outcomes,
        leaks: Mapping[str, Leak],
    ) -> None:
        """Of the fit to all the rows, which has seen its own `test`, only the other tests count."""
        self.final = outcomes
        self._add_transfers(task, data, outcomes)
        self.leaks.append({split: leaks[split] for split in data.other_tests if split in leaks})
        for name in (f"{split}_unseen_labels" for split in data.other_tests):
            self.counts[name] = data.counts[name]
            self.counts = +self.counts  # Without the zeros.

    def _add_transfers(
        self, task: TrainedTask[ProbeDataModule], data: ProbeDataModule, outcomes: Outcomes
    ) -> None:
        if self.diverged:
            return
        for split in (split for split in data.other_tests if split.startswith(TRANSFER)):
            given = {
                subtask: outcomes[None, subtask].other_tests[split].predictions
                for subtask in data.subtasks
            }
            lines = task.records_of(data, split, given)
            self.transfer_sets[split] = _digest_of_test(data, split)
            self.transfer_predictions += [{"test": split, **line} for line in lines]


def _digest_of_test(data: ProbeDataModule, split: str) -> str:
    return value_digest([data.forms(split), data.subtasks, data.gold(split)])


def write_cell(cell: files.Cell, result: Result, resamples: files.Resamples, run: CellRun) -> None:
    """Write all the files of a finished cell."""
    from lightprobe.views.curves import draw_curves  # matplotlib is slow to import.

    with files.writing_cell(cell, result, resamples):
        files.write_json_lines(cell.folder / files.PREDICTIONS, run.predictions)
        if run.transfer_predictions:
            path = cell.folder / files.TRANSFER_PREDICTIONS
            files.write_json_lines(path, run.transfer_predictions)
        if run.probe is not None:
            run.probe.save(cell.folder / files.PROBE)
        draw_curves(result, cell.folder / files.CURVES)


def saved_probe(
    config: Config,
    task: TrainedTask[ProbeDataModule],
    data: ProbeDataModule,
    probe: Probe,
    sources: Sequence[Source],
    outcomes: Outcomes,
) -> SavedProbe:
    """A cell's real probe, as it was fitted to `data`."""
    source = sources[probe.source] if sources else None
    real = [outcomes[None, subtask] for subtask in data.subtasks]
    index, mixed = probe.source, probe.mixed
    targets = [task.probe_target.of_subtask(subtask) for subtask in range(len(data.subtasks))]
    readout = targets[0].readout(data, index)
    if readout and targets[-1] != targets[0]:  # Each quantity has its own scale and offset.
        layers = [layer for target in targets if (layer := target.readout(data, index))]
        parameters = zip(*(layer.parameters() for layer in layers), strict=True)
        readout = fixed_readout(*map(torch.cat, parameters))
    networks = [outcome.network for outcome in real if outcome.network is not None]
    training = real[0].training
    inputs = data.dim * max(len(mixed), 1)
    outputs = readout.in_features if readout else task.probe_target.outputs(data)
    network = Network.of(config.probe, inputs, outputs, config.seed, task.default_hidden)
    record = describe_probe(
        config,
        source.backbone if source else None,
        replace(network, mixed_layers=list(probe.mixed_layers)),
        task.probe_target.answer,
        heads=data.subtasks,
        classes=data.classes,
        marks_spans=task.marks_spans,
        reads_chats=task.reads_chats,
        threshold=training.get("threshold"),
        threshold_negatives=int(training.get("threshold_negatives", 0)),
    )
    plain = torch.zeros(data.dim), torch.ones(data.dim)
    scale = [part[index].clone() for part in data.statistics] if data.statistics else plain
    if mixed and data.statistics:
        scale = [part[list(mixed)].T.flatten() for part in data.statistics]
    trained = [next(network.children()) if readout else network for network in networks]
    saved = SavedProbe(record, trained, copy(readout), *scale)
    if source:
        saved.edits.widths = torch.tensor(source.backbone.widths)
        is_binary = len(data.classes) == 2 and len(data.subtasks) == 1
        if is_binary and data.dim == source.backbone.widths[source.layer]:
            saved.edits.mean_difference = mean_difference(data.splits["train"], index)
    return saved
