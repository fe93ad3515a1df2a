"""Training the probes of several cells together, fold by fold."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback

from datamodules.base import ProbeDataModule
from datamodules.vectors.sources import Source
from lightprobe import registry
from lightprobe.config.schema import Config
from lightprobe.core.progress import progress_bars
from lightprobe.core.storage import value_digest
from lightprobe.outcome import CellRun
from lightprobe.running.fitting import BankFit, Fitted, Spec
from lightprobe.running.watching import Bar, EpochReport
from lightprobe.saved_probe import SavedProbe, describe_probe
from lightprobe.tasks.base import TrainedTask

# A member's weights, their gradients, Adam's two moments and the best weights so far.
COPIES_OF_WEIGHTS = 5

Log = Callable[[int, Mapping[str, float]], None]
"""Takes a cell's number and its live values."""


class Reading(NamedTuple):
    """Which sources a cell, or one of its random twins, reads."""

    layer: int
    embeddings: int | None = None


@dataclass
class Bank:
    """Cells that differ only in what `Spec` holds, and so share their batches."""

    task: TrainedTask
    configs: Sequence[Config]
    sources: Sequence[Source]
    readings: Sequence[Mapping[str | None, Reading]]
    """For each cell, by twin. None is the cell's own backbone."""
    log: Log = lambda cell, values: None

    def run(self) -> list[CellRun]:
        wanted = {name for config in self.configs for name in config.controls}
        runs = [CellRun() for _ in self.configs]
        folds = self.task.folds(self.sources, sorted(wanted - set(registry.TWINS)))
        for fold, data in enumerate(folds):
            data.setup()
            specs = [self._specs(cell, data) for cell in range(len(runs))]
            fitted = self._fit(data, specs, fold)
            for cell, run in enumerate(runs):
                own = {key: fitted[spec] for key, spec in specs[cell].items()}
                self._record(run, cell, data, own, fold)
        return runs

    def _specs(self, cell: int, data: ProbeDataModule) -> dict[tuple[str | None, str], Spec]:
        """By control and head."""
        config, readings = self.configs[cell], self.readings[cell]
        return {
            (control, head): Spec(
                reading.layer,
                data.label_set(index, None if control in readings else control),
                config.trainer.lr,
                config.probe.weight_decay,
                reading.embeddings,
            )
            for control in (None, *config.controls)
            for reading in [readings.get(control, readings[None])]
            for index, head in enumerate(data.heads)
        }

    def _fit(
        self, data: ProbeDataModule, specs: Sequence[Mapping[Any, Spec]], fold: int
    ) -> dict[Spec, Fitted]:
        saved = {
            spec
            for config, own in zip(self.configs, specs, strict=True)
            for (control, _), spec in own.items()
            if control is None and fold == 0 and config.trainer.save_probe
        }
        fitted = {}
        for chunk in self._chunks(data, sorted({spec for own in specs for spec in own.values()})):
            for spec, one in zip(chunk, self._fit_chunk(data, chunk, specs, fold), strict=True):
                one.network = one.network if spec in saved else None
                fitted[spec] = one
        baselines = {
            (head, split): self.task.baselines(data, head, split)
            for head in range(len(data.heads))
            for split in data.splits
            if split not in ("train", "dev")
        }
        for spec, one in fitted.items():
            if spec.labels < len(data.heads):
                for split, outcome in [("test", one.outcome), *one.outcome.other_tests.items()]:
                    outcome.baselines[:0] = baselines[spec.labels, split]
        return fitted

    def _chunks(self, data: ProbeDataModule, specs: list[Spec]) -> Iterator[list[Spec]]:
        """As few equal banks as fit the memory budget."""
        network = BankFit(self.task, data, specs, lambda *_: []).member(specs[0]).network
        needed = COPIES_OF_WEIGHTS * sum(p.nbytes for p in network.parameters() if p.requires_grad)
        most = max(int(self.task.config.trainer.bank_memory_gb * 1e9 // max(needed, 1)), 1)
        count = -(-len(specs) // most)
        for index in range(count):
            yield specs[index * len(specs) // count : (index + 1) * len(specs) // count]

    def _fit_chunk(
        self,
        data: ProbeDataModule,
        chunk: list[Spec],
        specs: Sequence[Mapping[Any, Spec]],
        fold: int,
    ) -> list[Fitted]:
        def report(by_member: Mapping[int, Mapping[str, float]]) -> None:
            by_spec = {chunk[member]: values for member, values in by_member.items()}
            for cell, own in enumerate(specs):
                values = {
                    "/".join(filter(None, ["train", control, head, name])): value
                    for (control, head), spec in own.items()
                    for name, value in by_spec.get(spec, {}).items()
                }
                if values:
                    self.log(cell, values | {"train/fold": fold})

        def watch(name: str, portion: int | None) -> list[Callback]:
            examples = portion or data.train_size
            step = f"{examples:,} examples" if name == "fit" else name
            reports = [EpochReport(report, examples)] if name == "fit" else []
            return [Bar(bars, bar, f"{title}: {step}"), *reports]

        title = f"{len(chunk)} probes" if len(chunk) > 1 else "1 probe"
        title += f", fold {fold + 1}" if hasattr(data, "fold") else ""
        fit = BankFit(self.task, data, chunk, watch, fold)
        with progress_bars() as bars:
            bar = bars.add_task(title, total=fit.fit_count)
            fitted = fit.run()
            bars.update(bar, description=f"Trained {title}")
        return fitted

    def _record(
        self, run: CellRun, cell: int, data: Any, fitted: Mapping[Any, Fitted], fold: int
    ) -> None:
        source = self.readings[cell][None].layer
        for control in (None, *self.configs[cell].controls):
            outcomes = {head: fitted[control, head].outcome for head in data.heads}
            run.outcomes.setdefault(control, []).append(outcomes)
        predictions = {head: fitted[None, head].predictions for head in data.heads}
        place = {"fold": fold} if hasattr(data, "fold") else {}
        if not any("diverged" in outcome.flags for outcome in run.outcomes[None][-1].values()):
            run.predictions += [place | line for line in self.task.records(data, predictions)]
        run.test_sets.append(value_digest([data.forms("test"), data.heads, data.gold("test")]))
        run.repeated.append(self.task.repeated(data))
        run.counts.update(data.counts)
        if fold == 0:
            run.counts += data.source_counts[source] if data.source_counts else Counter()
            run.device = data.device
            if self.configs[cell].trainer.save_probe:
                networks = [fitted[None, head].network for head in data.heads]
                run.probe = self._saved(self.configs[cell], data, source, networks)

    def _saved(self, config: Config, data: Any, source: int, networks: list[Any]) -> SavedProbe:
        readout = self.task.readout(data, source)
        record = describe_probe(
            config,
            self.sources[source].backbone.fingerprint if self.sources else {},
            heads=list(data.heads),
            classes=list(data.classes),
            inputs=data.dim,
            outputs=readout.in_features if readout else self.task.outputs(data),
            marks_spans=self.task.marks_spans,
        )
        plain = torch.zeros(data.dim), torch.ones(data.dim)
        scale = [part[source].clone() for part in data.statistics] if data.statistics else plain
        trained = [network[0] if readout else network for network in networks]
        return SavedProbe(record, trained, copy(readout), *scale)
