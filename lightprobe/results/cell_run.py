"""Everything that running one cell produced, gathered fold by fold."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field

import torch

from datamodules.base import ProbeDataModule
from datamodules.splitting import TRANSFER
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.core.storage import value_digest
from lightprobe.interventions.base import Measured
from lightprobe.outcome import Outcome
from lightprobe.probe_edits import mean_difference
from lightprobe.probe_file import describe_probe
from lightprobe.records import Record
from lightprobe.saved_probe import SavedProbe
from lightprobe.solvers.fitting import Probe
from lightprobe.tasks.base import Leak, TrainedTask
from probes.networks.layers import fixed_readout

TEXT_ONLY = "text_only"
"""This baseline's outcomes are gathered as a control's are."""


@dataclass
class CellRun:
    outcomes: dict[str | None, list[dict[str, Outcome]]] = field(default_factory=dict)
    """By control, None being the real thing; then by fold; then by head."""
    counts: Counter[str] = field(default_factory=Counter)
    test_sets: list[str] = field(default_factory=list)
    """A digest for each fold. Two cells with the same can be compared in pairs."""
    predictions: list[Record] = field(default_factory=list)
    transfer_predictions: list[Record] = field(default_factory=list)
    leaks: list[Mapping[str, Leak]] = field(default_factory=list)
    """By fold, then by test split."""
    classes: Sequence[str] = ()
    probe: SavedProbe | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    interventions: dict[str, Measured] = field(default_factory=dict)

    @property
    def diverged(self) -> bool:
        heads = (fold.values() for folds in self.outcomes.values() for fold in folds)
        return any("diverged" in outcome.flags for own in heads for outcome in own)

    def add_fold(
        self,
        task: TrainedTask[ProbeDataModule],
        data: ProbeDataModule,
        source: int,
        outcomes: Mapping[tuple[str | None, str], Outcome],
        leaks: Mapping[str, Leak],
    ) -> None:
        """`outcomes` are by control and head."""
        fold = len(self.test_sets)
        for control in dict.fromkeys(control for control, _ in outcomes):
            by_head = {head: outcomes[control, head] for head in data.heads}
            self.outcomes.setdefault(control, []).append(by_head)
        real = self.outcomes[None][fold]
        if not any("diverged" in outcome.flags for outcome in real.values()):
            lines = task.records(data, {head: own.predictions for head, own in real.items()})
            self.predictions += [{"fold": fold, **x} if task.has_folds else x for x in lines]
            transfers = [split for split in data.tests if split.startswith(TRANSFER)]
            for split in transfers if task.records_transfers else ():
                given = {head: own.other_tests[split].predictions for head, own in real.items()}
                lines = task.records_of(data, split, given)
                self.transfer_predictions += [{"test": split, **line} for line in lines]
        self.test_sets.append(value_digest([data.forms("test"), data.heads, data.gold("test")]))
        self.leaks.append(leaks)
        self.counts.update(data.counts)
        if fold == 0:
            self.counts += data.source_counts[source] if data.source_counts else Counter()
            self.device, self.classes = data.device, data.classes

    def keep_probe(
        self,
        config: Config,
        task: TrainedTask[ProbeDataModule],
        data: ProbeDataModule,
        probe: Probe,
        source: Source | None,
    ) -> None:
        """That of the first fold."""
        index, blended = probe.source, probe.blended
        targets = [task.probe_target.of_head(head) for head in range(len(data.heads))]
        readout = targets[0].readout(data, index)
        if readout and targets[-1] != targets[0]:  # Each quantity has its own scale and offset.
            layers = [layer for own in targets if (layer := own.readout(data, index))]
            readout = fixed_readout(
                *(torch.cat(x) for x in zip(*(own.parameters() for own in layers), strict=True))
            )
        networks = [
            own.network for own in self.outcomes[None][0].values() if own.network is not None
        ]
        training = self.outcomes[None][0][data.heads[0]].training
        record = describe_probe(
            config,
            source.backbone.fingerprint if source else {},
            heads=list(data.heads),
            classes=list(data.classes),
            inputs=data.dim * max(len(blended), 1),
            blended_layers=list(probe.blended_layers),
            outputs=readout.in_features if readout else task.probe_target.outputs(data),
            marks_spans=task.marks_spans,
            reads_chats=task.reads_chats,
            threshold=training.get("threshold"),
            threshold_negatives=int(training.get("threshold_negatives", 0)),
        )
        plain = torch.zeros(data.dim), torch.ones(data.dim)
        scale = [part[index].clone() for part in data.statistics] if data.statistics else plain
        if blended and data.statistics:
            scale = [part[list(blended)].T.flatten() for part in data.statistics]
        trained = [next(network.children()) if readout else network for network in networks]
        self.probe = SavedProbe(record, trained, copy(readout), *scale)
        if source:
            self.probe.edits.widths = torch.tensor(source.backbone.widths)
            is_binary = len(data.classes) == 2 and len(data.heads) == 1
            if is_binary and data.dim == source.backbone.widths[source.layer]:
                self.probe.edits.mean_difference = mean_difference(data.splits["train"], index)
