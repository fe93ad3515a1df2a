"""Fitting one bank of probes, as often as the scores ask, and testing it."""

import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torchmetrics import MetricCollection

from backbones.lightning_setup import precision_of, quiet_trainer
from datamodules.base import ProbeDataModule
from lightprobe.core.errors import UserError
from lightprobe.outcome import Outcome
from lightprobe.running import effort
from lightprobe.tasks.base import TrainedTask
from probes import (
    DibsRecorder,
    Member,
    Plateau,
    PortionSchedule,
    ProbeBank,
    VariationalCode,
    fit_portions,
    make_bayesian,
)
from probes.effort.formulas import portion_sizes
from probes.metrics.summed import Ratio

PORTION_SCORES = {"online", "curve", "sdl"}


@dataclass(frozen=True, order=True)
class Spec:
    """What sets one member of a bank apart from the others."""

    source: int
    labels: int
    lr: float
    weight_decay: float
    embeddings: int | None = None
    """The source that is layer 0 of the same model, where conditional probing needs it."""


@dataclass
class Fitted:
    outcome: Outcome
    predictions: dict[str, Tensor]
    network: nn.Module | None


Watcher = Callable[[str, int | None], Sequence[Callback]]
"""Gives the callbacks that show one fit, from its name and, if only a portion, its size."""


@dataclass
class BankFit:
    task: TrainedTask
    data: ProbeDataModule
    specs: Sequence[Spec]
    watch: Watcher
    fold: int = 0

    @property
    def fit_count(self) -> int:
        scores = set(self.task.config.scores)
        portions = len(portion_sizes(self.data.train_size)) if scores & PORTION_SCORES else 1
        return portions + len(scores & {"variational", "conditional"})

    def run(self) -> list[Fitted]:
        try:
            return self._run()
        except SIGTERMException:
            raise SystemExit(128 + signal.SIGTERM) from None  # Lightning would report success.
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                # Lightning exits instead, and leaves Ctrl-C ignored: a notebook could not go on.
                signal.signal(signal.SIGINT, signal.default_int_handler)
                raise stop.__context__ from None
            raise

    def member(self, spec: Spec, sources: tuple[int, ...] | None = None) -> Member:
        task, data = self.task, self.data
        readout = task.readout(data, spec.source)
        inputs = data.dim * (len(sources) if sources else 1)
        network = task.network(
            task.config, inputs, readout.in_features if readout else task.outputs(data)
        )
        network = nn.Sequential(network, readout) if readout else network
        return Member(network, sources or spec.source, spec.labels, spec.lr, spec.weight_decay)

    def _run(self) -> list[Fitted]:
        config, data = self.task.config, self.data
        plateau = Plateau(config.trainer.patience)
        recorder = DibsRecorder(config.trainer.dibs_every_step)
        last_fit = [plateau, recorder] if "dibs" in config.scores else [plateau]

        def make_probe() -> ProbeBank:
            return self.task.probe([self.member(spec) for spec in self.specs], data)

        def make_trainer(schedule: PortionSchedule) -> Trainer:
            if schedule.remaining == 1:
                return self._trainer([*last_fit, schedule])
            size = schedule.sizes[-schedule.remaining]
            return self._trainer([Plateau(config.trainer.patience), schedule], portion=size)

        if PORTION_SCORES & set(config.scores):
            bank, portions = fit_portions(make_probe, make_trainer, data)
        else:
            bank, portions = make_probe(), []
            self._trainer(last_fit).fit(bank, datamodule=data)

        fitted = self._test(bank)
        for index, (spec, one) in enumerate(zip(self.specs, fitted, strict=True)):
            trivial = self.task.trivial_loss(data, spec.labels % len(data.heads))
            effort.add_training(one.outcome, plateau.courses[index], config, data, trivial)
            if "dibs" in config.scores:
                effort.add_dibs(one.outcome, recorder, index, trivial)
            effort.add_portions(one.outcome, portions, index, trivial, config)
        outcomes = [one.outcome for one in fitted]
        if "variational" in config.scores:
            self._add_variational(outcomes)
        if "conditional" in config.scores:
            self._add_conditional(outcomes)
        for outcome in outcomes:
            if not all(map(math.isfinite, [*outcome.metrics.values(), *outcome.training.values()])):
                outcome.flags.add("diverged")
        return fitted

    def _test(self, bank: ProbeBank) -> list[Fitted]:
        def test(split: str) -> list[Outcome]:
            data.test_split = split
            self._trainer([], f"test on {split}").test(bank, datamodule=data, verbose=False)
            data.test_split = "test"
            outcomes = [
                Outcome(scores, {name: x for name, x in resampled.items() if name in scores})
                for scores, resampled in zip(bank.scores, bank.resampled, strict=True)
            ]
            for spec, outcome, own in zip(self.specs, outcomes, bank.predictions, strict=True):
                is_real = spec.labels < len(data.heads)
                if is_real and (more := self.task.breakdown(data, split, own)):
                    outcome.add_scores(more, data.splits[split].group_count, self.fold)
            return outcomes

        data, bank.fold = self.data, self.fold
        others = {s: test(s) for s in data.splits if s not in ("train", "dev", "test")}
        outcomes = test("test")
        for index, outcome in enumerate(outcomes):
            outcome.other_tests = {split: own[index] for split, own in others.items()}
        return list(map(Fitted, outcomes, bank.predictions, bank.networks))

    def _add_variational(self, outcomes: Sequence[Outcome]) -> None:
        config, code = self.task.config, VariationalCode()
        try:
            # The prior takes the place of weight decay.
            members = [
                replace(member, network=make_bayesian(member.network, config.seed), weight_decay=0)
                for member in map(self.member, self.specs)
            ]
        except ValueError as error:
            raise UserError(f"scores: {error}") from None
        epochs = config.trainer.variational_epochs
        trainer = self._trainer([code], "variational", max_epochs=epochs, limit_val_batches=0)
        trainer.fit(self.task.probe(members, self.data), datamodule=self.data)
        for index, outcome in enumerate(outcomes):
            effort.add_variational(outcome, code, index)

    def _add_conditional(self, outcomes: Sequence[Outcome]) -> None:
        """The test loss from layer 0 alone, less that from layer 0 joined with the layer."""
        readers: dict[tuple[Spec, tuple[int, ...]], int] = {}
        pairs = []
        for spec in self.specs:
            assert spec.embeddings is not None
            alone = (replace(spec, source=spec.embeddings), (spec.embeddings,))
            joined = (spec, (spec.embeddings, spec.source))
            pairs.append([readers.setdefault(key, len(readers)) for key in (alone, joined)])
        bank = self.task.probe([self.member(*reader) for reader in readers], self.data)
        trainer = self._trainer([Plateau(self.task.config.trainer.patience)], "conditional")
        trainer.fit(bank, datamodule=self.data)
        batches = self.data.test_loss_batches()
        groups, bits, scored = bank.to(self.data.device).measure_words(batches)
        for outcome, (first, second) in zip(outcomes, pairs, strict=True):
            gain = MetricCollection({"conditional_information": Ratio()})
            gain.update(groups, bits[first] - bits[second], scored[first])
            outcome.add_scores(gain, batches.examples.group_count, self.fold)

    def _trainer(
        self,
        callbacks: Sequence[Any],
        name: str = "fit",
        portion: int | None = None,
        **options: Any,
    ) -> Trainer:
        config = self.task.config
        mixed = precision_of(config.trainer.precision, self.data.device) == "bfloat16"
        return quiet_trainer(
            self.data.device,
            callbacks=[*callbacks, *self.watch(name, portion)],
            precision="bf16-mixed" if mixed else "32-true",
            **{"max_epochs": config.trainer.max_epochs} | options,
        )
