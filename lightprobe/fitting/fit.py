"""Fitting one bank of probes with the config's solver, and testing it.

A `Fitter` does the work on one fold, and gives the `Fit` that each score then measures.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from backbones.devices import precision_of
from backbones.lightning_setup import quiet_trainer
from datamodules.base import ProbeDataModule
from datamodules.splitting import THRESHOLD
from lightprobe.config import registry
from lightprobe.fitting.resume import SavedFits, can_save, restore, state_of
from lightprobe.fitting.solvers import Folds, Solving
from lightprobe.fitting.thresholds import held_out_scores, set_final_thresholds
from lightprobe.inference.from_config import has_positive
from lightprobe.outcome import Outcome, outcomes_of
from lightprobe.tasks.base import TrainedTask
from lightprobe.tasks.targets import Target
from probes import ClassifierProbe, Member, PortionSchedule, ProbeBank, fit_portions
from probes.effort.portions import Portion, Progress
from probes.networks.layers import MixingMember, ScalarMix

ProgressCallbacks = Callable[[str, int | None], Sequence[Callback]]
"""Gives the callbacks that show one fit, from its name and, if only a portion, its size."""


@dataclass(frozen=True, order=True, kw_only=True)
class Probe:
    """What sets one member of a bank apart from the others."""

    source: int
    labels: str = ""
    """The control whose labels it learns, in place of the real ones."""
    subtask: int = 0
    lr: float = 0
    weight_decay: float = 0
    embeddings: int | None = None
    """The source that is layer 0 of the same model, where a score needs it."""
    mixed: tuple[int, ...] = ()
    """Where it learns a mix of layers, their sources, of which `source` is the last."""
    mixed_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Fit:
    """A trained and tested bank, as scores see it. Its members are in the order of `probes`."""

    fitter: "Fitter"
    probes: Sequence[Probe]
    bank: ProbeBank
    portions: Sequence[Portion]
    """Empty unless a score `needs_portions`."""
    outcomes: Sequence[Outcome]
    """Each member's test scores and predictions, and how its training went."""
    trivial_losses: Sequence[float]
    """For each member, the test loss of a guess that ignores the vectors."""

    @property
    def data(self) -> ProbeDataModule:
        """The DataModule that the bank was trained and tested on."""
        return self.fitter.data

    @property
    def headline(self) -> str:
        """The metric that will lead the cell's results."""
        scored = {name for outcome in self.outcomes for name in outcome.metrics}
        chosen = self.fitter.task.config.headline
        return self.fitter.target.headline_for(chosen, self.data.classes, scored)


@dataclass(frozen=True)
class Fitter:
    """Makes and trains banks on one fold of a task's data, for the subtasks that share a target."""

    task: TrainedTask[ProbeDataModule]
    target: Target[ProbeDataModule]
    data: ProbeDataModule
    fold: int = 0
    progress: ProgressCallbacks | None = None
    saved: SavedFits = field(default_factory=SavedFits)
    earlier: Mapping[Probe, Sequence[Outcome]] = field(default_factory=dict)
    """For the final fit of a task that `refits`, each probe's outcome in every fold."""

    def fit(self, probes: Sequence[Probe], recorders: Sequence[Callback], in_portions: bool) -> Fit:
        """`recorders` join the fit to all the data, which is also the last of the portions."""
        target, data = self.target, self.data
        registry.solver_of(self.task.config.probe.solver).check_target(target, data)
        subtasks = {probe.subtask for probe in probes}
        trivial = {subtask: target.trivial_loss(data, subtask) for subtask in subtasks}
        trivial_losses = [trivial[probe.subtask] for probe in probes]
        bank, portions, trained = self._fit_or_resume(
            probes, recorders, in_portions, trivial_losses
        )
        outcomes = self.test(bank, probes)
        for outcome, network, training in zip(outcomes, bank.networks, trained, strict=True):
            outcome.network = network
            outcome.add(training)
            outcome.training["dev_loss"] /= target.loss_scale(data)
        return Fit(self, probes, bank, portions, outcomes, trivial_losses)

    def _fit_or_resume(
        self,
        probes: Sequence[Probe],
        recorders: Sequence[Callback],
        in_portions: bool,
        trivial_losses: Sequence[float],
    ) -> tuple[ProbeBank, list[Portion], list[Outcome]]:
        """The trained bank, the portions' records, and how each member's training went."""
        whole = self._solving([self.earlier[probe] for probe in probes] if self.earlier else ())
        file = self.saved.next_file()

        def make_bank() -> ProbeBank:
            return self.bank([self.member(probe) for probe in probes])

        def make_trainer(*schedule: PortionSchedule) -> Trainer:
            if schedule and (left := schedule[0].remaining) > 1:
                part, size = self._solving(), schedule[0].sizes[-left]
                return self.trainer("fit", [*part.callbacks, *schedule], part.epochs, portion=size)
            return self.trainer("fit", [*whole.callbacks, *recorders, *schedule], whole.epochs)

        def save(progress: Progress, **more: object) -> None:
            file.save({"progress": progress.plain(), **more})

        state = file.load()
        progress = Progress.from_plain(state["progress"]) if state else Progress()
        if "trained" in state:
            bank = make_bank()
            bank.trainer = self.trainer("fit")
            restore(state, bank, recorders)
            return bank, progress.portions, [Outcome(**fields) for fields in state["trained"]]
        if in_portions:
            bank, _ = fit_portions(make_bank, make_trainer, self.data, progress=progress, keep=save)
        else:
            bank = make_bank()
            make_trainer().fit(bank, datamodule=self.data)
        trained = [whole.outcome(member, loss) for member, loss in enumerate(trivial_losses)]
        if can_save(recorders):
            save(progress, trained=[*map(vars, trained)], **state_of(bank, recorders))
        return bank, progress.portions, trained

    def solve(self, members: Sequence[Member], name: str) -> ProbeBank:
        """A further fit by the config's solver, for a score that needs one."""
        bank, solving = self.bank(members), self._solving()
        self.train(bank, self.trainer(name, solving.callbacks, solving.epochs))
        return bank

    def train(self, bank: ProbeBank, trainer: Trainer, recorders: Sequence[Callback] = ()) -> None:
        """Fit `bank`, or restore it and the trainer's `recorders` from what a killed run saved."""
        file, bank.trainer = self.saved.next_file(), trainer
        if state := file.load():
            restore(state, bank, recorders)
            return
        trainer.fit(bank, datamodule=self.data)
        if can_save(recorders):
            file.save(state_of(bank, recorders))

    def _solving(self, folds: Folds = ()) -> Solving:
        config = self.task.config
        return registry.solver_of(config.probe.solver).start(config, folds)

    def member(self, probe: Probe, joined: tuple[int, ...] = ()) -> Member:
        """With fresh weights. Any `joined` sources take the place of the probe's."""
        task, data = self.task, self.data
        readout = self.target.readout(data, probe.source)
        outputs = readout.in_features if readout else self.target.outputs(data)
        network = task.network(task.config, data.dim * max(len(joined), 1), outputs)
        if probe.mixed:
            network = nn.Sequential(ScalarMix(probe.mixed_layers), network)
        if readout:
            network = nn.Sequential(network, readout)
        labels = data.label_set(probe.subtask, probe.labels or None)
        if probe.mixed:
            return MixingMember(network, probe.mixed, labels, probe.lr, probe.weight_decay)
        return Member(network, joined or probe.source, labels, probe.lr, probe.weight_decay)

    def bank(self, members: Sequence[Member]) -> ProbeBank:
        return self.target.probe(members, self.data)

    def trainer(
        self,
        name: str,
        callbacks: Sequence[Callback] = (),
        epochs: int = 0,
        *,
        portion: int | None = None,
        validates: bool = True,
    ) -> Trainer:
        is_bfloat16 = (
            precision_of(self.task.config.trainer.precision, self.data.device) == "bfloat16"
        )
        progress = self.progress(name, portion) if self.progress else ()
        return quiet_trainer(
            self.data.device,
            callbacks=[*callbacks, *progress],
            precision="bf16-mixed" if is_bfloat16 else "32-true",
            max_epochs=epochs,
            limit_val_batches=None if validates else 0,
        )

    def test(self, bank: ProbeBank, probes: Sequence[Probe]) -> list[Outcome]:
        """For each member, its scores on `test`, which hold those on any other tests."""
        calibrations = self._calibrate(bank, probes)
        tests = {split: self._test_on(split, bank, probes) for split in self.data.tests}
        outcomes = tests.pop("test")
        for member, outcome in enumerate(outcomes):
            outcome.other_tests = {split: tested[member] for split, tested in tests.items()}
            outcome.training |= calibrations[member].training
            outcome.held_out = calibrations[member].held_out
        further = () if self.earlier else self.task.further_outcomes(bank, self.data, self.fold)
        for outcome, more in zip(outcomes, further, strict=False):
            outcome.add(more)
        return outcomes

    def test_rival(
        self, outputs: Mapping[str, Tensor], subtask: int, folds: Sequence[Outcome] = ()
    ) -> Outcome:
        """Score some other model's outputs, by split [items, size], just as a probe's are.

        In a final fit, `folds` are that model's earlier outcomes.
        """
        probe, data = Probe(source=0, subtask=subtask), self.data.with_vectors(outputs)
        fitter = replace(self, data=data, progress=None, earlier={probe: folds} if folds else {})
        bank = fitter.bank([Member(nn.Identity(), labels=self.data.label_set(subtask))])
        bank.trainer = fitter.trainer("rival")
        [outcome] = fitter.test(bank, [probe])
        return outcome

    def _calibrate(self, bank: ProbeBank, probes: Sequence[Probe]) -> list[Outcome]:
        """Set what the bank's tests need. With no background, a fold's threshold has to wait."""
        config, data = self.task.config, self.data
        flags_by_folds = self.task.refits and has_positive(config, data.classes)
        if THRESHOLD in data.splits or not (flags_by_folds and isinstance(bank, ClassifierProbe)):
            settings = self.target.calibrate(bank, data, config)
        elif self.earlier:
            folds = [self.earlier[probe] for probe in probes]
            settings = set_final_thresholds(bank, data, folds, config.data.false_positive_rate)
        else:
            return [Outcome(held_out=scores) for scores in held_out_scores(bank, data)]
        return [Outcome(training=settings.get(member, {})) for member in bank.everyone]

    def _test_on(self, split: str, bank: ProbeBank, probes: Sequence[Probe]) -> list[Outcome]:
        target, data = self.target, self.data
        self.trainer(f"test on {split}").test(bank, datamodule=data.tested_on(split), verbose=False)
        outcomes = outcomes_of(bank.test_metrics, bank.test_groups, self.fold)
        subtasks = {probe.subtask for probe in probes if not probe.labels}
        baselines = {subtask: target.baselines(data, subtask, split) for subtask in subtasks}
        for probe, outcome, predicted in zip(probes, outcomes, bank.predictions, strict=True):
            outcome.predictions = predicted
            if not probe.labels:
                outcome.baselines += baselines[probe.subtask]
                if more := target.breakdown(data, split, predicted):
                    outcome.add(*outcomes_of([more], data.splits[split].group_count, self.fold))
            outcome.drop(target.misleading_on(split))
        return outcomes
