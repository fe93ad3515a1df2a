"""Everything that running one cell produced, gathered fold by fold."""

from collections import Counter
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field

import torch

from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe.config.schema import Config
from lightprobe.core.storage import value_digest
from lightprobe.outcome import Outcome
from lightprobe.saved_probe import SavedProbe, describe_probe
from lightprobe.tasks.base import Record, TrainedTask


@dataclass
class CellRun:
    outcomes: dict[str | None, list[dict[str, Outcome]]] = field(default_factory=dict)
    """By control, None being the real thing; then by fold; then by head."""
    counts: Counter[str] = field(default_factory=Counter)
    test_sets: list[str] = field(default_factory=list)
    """A digest for each fold. Two cells with the same can be compared in pairs."""
    predictions: list[Record] = field(default_factory=list)
    repeated: list[float] = field(default_factory=list)
    """For each fold, the share of the test data that also occurs in training."""
    probe: SavedProbe | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def add_fold(
        self,
        task: TrainedTask[ProbeDataModule],
        data: ProbeDataModule,
        source: int,
        outcomes: Mapping[tuple[str | None, str], Outcome],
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
        self.test_sets.append(value_digest([data.forms("test"), data.heads, data.gold("test")]))
        self.repeated.append(task.repeated(data))
        self.counts.update(data.counts)
        if fold == 0:
            self.counts += data.source_counts[source] if data.source_counts else Counter()
            self.device = data.device

    def keep_probe(
        self,
        config: Config,
        task: TrainedTask[ProbeDataModule],
        data: ProbeDataModule,
        index: int,
        source: Source | None,
    ) -> None:
        """That of the first fold, which read `data`'s source at `index`."""
        readout = task.probe_target.readout(data, index)
        record = describe_probe(
            config,
            source.backbone.fingerprint if source else {},
            heads=list(data.heads),
            classes=list(data.classes),
            inputs=data.dim,
            outputs=readout.in_features if readout else task.probe_target.outputs(data),
            marks_spans=task.marks_spans,
        )
        plain = torch.zeros(data.dim), torch.ones(data.dim)
        scale = [part[index].clone() for part in data.statistics] if data.statistics else plain
        networks = [
            own.network for own in self.outcomes[None][0].values() if own.network is not None
        ]
        trained = [next(network.children()) if readout else network for network in networks]
        self.probe = SavedProbe(record, trained, copy(readout), *scale)
