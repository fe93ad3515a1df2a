"""From the outcomes of a cell's probes to its result."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch

from backbones.devices import precision_of
from datamodules.formats.class_files import name_of_files
from datamodules.splitting import SOURCE, TRANSFER
from datamodules.vectors.sources import Source
from lightprobe.config.registry import plugin_digests
from lightprobe.config.schema import Config, to_dict
from lightprobe.inference.from_config import THRESHOLD_METRICS
from lightprobe.models import layer_name
from lightprobe.outcome import Baseline, Outcome
from lightprobe.running.cell_run import CellRun
from lightprobe.running.merging import CHOICES, merge, pooled
from lightprobe.store.choice import folds_key, other_test_key
from lightprobe.store.definitions import Definitions
from lightprobe.store.files import Resamples
from lightprobe.store.result import (
    TEXT_ONLY,
    Difference,
    Effect,
    Fold,
    Head,
    Provenance,
    Result,
    Rival,
    Scores,
    Settings,
    TestScores,
    is_rival_baseline,
)
from lightprobe.store.upgrade.results import METHOD
from lightprobe.tasks.base import AnyTask, TrainedTask
from lightprobe.tasks.monitoring import flags_by_length
from lightprobe.views.warnings.judging import cautions_for
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest
from probes.metrics.intervals import (
    RESAMPLES,
    interval,
    paired_difference,
    score_difference,
    score_interval,
)
from probes.metrics.thresholds import describe_shortfall

PACKAGES = (
    *("lightprobe", "torch", "lightning", "transformers"),
    *("torchmetrics", "gensim", "numpy", "scikit-learn"),
)
"""Those whose versions a result records."""

BySubtask = Mapping[str, Outcome]
ByRival = Mapping[str | None, Outcome]


def assemble_results(
    config: Config, task: AnyTask, run: CellRun, origin: Provenance
) -> tuple[Result, Resamples]:
    """A cell's result, and the bootstrap's resamples that are stored beside it."""
    if run.diverged:
        raise UserError(
            f"Training diverged: a loss is not finite. Lower trainer.lr from {config.trainer.lr:g}."
        )
    defined, target = Definitions.registered(config.task, config.scores), task.probe_target
    folds, subtasks, rivals = _merged(task, run, defined)
    real = rivals.pop(None)
    if "word_type" in rivals and target.headline == "accuracy":
        real = _with_selectivity(real, rivals["word_type"])
    headline, has_folds = _headline(config, task, run, real), len(folds[None]) > 1
    one_test = _Scorer(headline, config.protocol == "sound", task.scores_words)
    all_folds = replace(one_test, cross_validated=task.pools_folds and has_folds)

    other_tests = {
        split: one_test.test(test, _on(split, {name: rivals[name].other_tests for name in rivals}))
        for split, test in real.other_tests.items()
    }
    # The test split stands for a transfer test that is the training file.
    if training_files := task.self_transfers if isinstance(task, TrainedTask) else ():
        other_tests |= {split: all_folds.test(real, rivals) for split in training_files}
        as_listed = [TRANSFER + name_of_files(files) for files in config.data.transfer]
        listed = {split: other_tests[split] for split in as_listed if split in other_tests}
        other_tests = listed | other_tests
    names = task.held_out_sources if isinstance(task, TrainedTask) else ()
    sources = [SOURCE + name for name in names]
    for fold, source in enumerate(sources):
        of_rivals: ByRival = {name: folds[name][fold] for name in rivals}
        other_tests[source] = one_test.test(folds[None][fold], of_rivals)

    baselines = {name: subtasks[name] for name in rivals if name and is_rival_baseline(name)}
    by_length = flags_by_length(folds[None])
    result = Result(
        config=Settings.from_json(to_dict(config)),
        provenance=origin,
        headline=headline,
        classes=list(run.classes),
        **all_folds.test(real, rivals),
        spread=_spread(folds[None]),
        counts=dict(sorted(run.counts.items())),
        training=real.training,
        other_tests=other_tests,
        heads={
            subtask: all_folds.subtask(outcome, _on(subtask, baselines))
            for subtask, outcome in subtasks[None].items()
            if subtask
        },
        folds=[*map(one_test.fold, folds[None])] if has_folds else [],
        curves=real.curves,
        notes=list(task.notes),
        lists=real.lists | ({"flags_by_length": by_length} if by_length else {}),
        interventions={name: Effect.from_json(found) for name, found in run.interventions.items()},
        definitions=defined.to_store(real.metrics, real.curves, target.loss_unit),
        warnings=[],
    )
    for tested, source in zip(result.folds, sources, strict=False):
        tested.test = source
    for name, control in result.controls.items():
        control.curves = rivals[name].curves
    if run.interventions and has_folds:
        result.notes.append("Interventions use the first fold's probe and test rows.")
    result.warnings, notes = cautions_for(result, real.flags, run.leaks, task.expected_counts)
    result.notes += notes

    resamples = real.resampled | {
        other_test_key(split): test.resampled[headline]
        for split, test in (real.other_tests | dict.fromkeys(training_files, real)).items()
        if headline in test.resampled
    }
    if all_folds.cross_validated:
        resamples |= _for_nesting(result, run, folds, subtasks)
    return result, resamples


def _on(part: str, rivals: Mapping[Any, Mapping[str, Outcome]]) -> ByRival:
    """The outcomes on one test or subtask, of the rivals that have it."""
    return {name: parts[part] for name, parts in rivals.items() if part in parts}


def _merged(
    task: AnyTask, run: CellRun, defined: Definitions
) -> tuple[dict[str | None, list[Outcome]], dict[str | None, BySubtask], dict[str | None, Outcome]]:
    """By control, None being the real probe: its outcome by fold, by subtask, and in all."""
    folds, subtasks, whole = {}, {}, {}
    for control, outcomes in run.outcomes.items():
        folds[control] = [_of_subtasks(task, fold, defined) for fold in outcomes]
        subtasks[control] = _by_subtask(task, outcomes, defined)
    for (control, subtask), final in run.final.items():
        _take_from_final(subtasks[control][subtask], final)
    for control in run.outcomes:
        if task.pools_folds:
            whole[control] = _of_subtasks(task, subtasks[control], defined)
        else:
            whole[control] = merge(folds[control], defined)
    return folds, subtasks, whole


def _for_nesting(
    result: Result,
    run: CellRun,
    folds: Mapping[str | None, Sequence[Outcome]],
    subtasks: Mapping[str | None, BySubtask],
) -> Resamples:
    """Give each fold its size and its rivals' scores, from which a nested score is put together.

    Returns the headline's resamples, [folds, resamples], which are NaN for a fold without it.
    """
    missing, resamples = np.full(RESAMPLES, np.nan), dict[str, list[np.ndarray]]()
    for number, fold in enumerate(result.folds):
        subtask = next(iter(run.outcomes[None][number].values()))
        fold.rows = len(next(iter(subtask.predictions.values())))
        fold.rivals = {name: rival[number].metrics for name, rival in folds.items() if name}
        for name, outcomes in folds.items():
            resampled = outcomes[number].resampled
            if parts := [
                _r2_in_whole(run.outcomes[name][number][subtask], whole)
                for subtask, whole in subtasks[name].items()
                if "r2" in whole.metrics
            ]:
                fold.r2_in_whole |= {name or "": fmean(value for value, _ in parts)}
                resampled = resampled | {"r2": np.mean([drawn for _, drawn in parts], axis=0)}
            of_folds = resamples.setdefault(folds_key(name), [])
            of_folds.append(resampled.get(result.headline, missing))
    return {key: np.array(of_folds, np.float32) for key, of_folds in resamples.items()}


def _r2_in_whole(fold: Outcome, whole: Outcome) -> tuple[float, np.ndarray]:
    """A fold's R2 against the whole test's variance, with its resamples. Their mean is the whole's.

    Its own R2 is no part of that: a source whose labels hardly vary has one far below 0.
    """
    if not (error := fold.metrics["mse"]):
        return 1, np.ones(RESAMPLES)
    unexplained = (1 - whole.metrics["r2"]) * error / whole.metrics["mse"]
    factors = fold.resampled["mse"] / error
    if fold.metrics.get("r2", 1) < 1:  # A draw moves the labels' variance too.
        factors = (1 - fold.resampled["r2"]) / (1 - fold.metrics["r2"])
    return 1 - unexplained, 1 - unexplained * factors


def _headline(config: Config, task: AnyTask, run: CellRun, real: Outcome) -> str:
    headline = task.probe_target.headline_for(config.headline, run.classes, real.metrics)
    if headline in real.metrics:
        return headline
    training = next(iter(run.outcomes[None][0].values())).training
    count = training.get("threshold_negatives")
    if headline in THRESHOLD_METRICS and count is not None and "threshold" not in training:
        shortfall = describe_shortfall(int(count), config.data.false_positive_rate)
        raise UserError(f"There is no {headline}. {shortfall} Set data.false_positive_rate.")
    others = f" It has: {', '.join(real.metrics)}." if real.metrics else ""
    raise UserError(f"The test split has nothing to score {headline} on.{others}")


def _of_subtasks(task: AnyTask, subtasks: BySubtask, defined: Definitions) -> Outcome:
    """All subtasks as one. Each of the target's groups of subtasks gets a headline of its own."""
    outcome = merge([*subtasks.values()], defined, of_subtasks=True)
    headline = task.probe_target.headline
    for group, members in task.probe_target.subtask_groups(list(subtasks)).items():
        if not members:
            continue
        part = merge([subtasks[subtask] for subtask in members], defined)
        name = f"{headline}_{group}"
        outcome.metrics[name] = part.metrics[headline]
        outcome.resampled[name] = part.resampled[headline]
        outcome.units[name] = part.units[headline]
        for curve, points in part.curves.items():
            for point, of_group in zip(outcome.curves[curve], points, strict=False):
                if headline in of_group:
                    point[name] = of_group[headline]
        outcome.baselines += [
            Baseline(f"{baseline.name}_{group}", name, baseline.value)
            for baseline in part.baselines
            if baseline.metric == headline
        ]
    return outcome


def _by_subtask(task: AnyTask, folds: Sequence[BySubtask], defined: Definitions) -> BySubtask:
    join = pooled if task.pools_folds else merge
    names = dict.fromkeys(subtask for fold in folds for subtask in fold)
    return {
        subtask: join([fold[subtask] for fold in folds if subtask in fold], defined)
        for subtask in names
    }


def _take_from_final(folds: Outcome, final: Outcome) -> None:
    """The fit to all the rows gives the transfer tests, and the choices that are saved with it."""
    folds.other_tests = final.other_tests
    folds.flags |= final.flags
    folds.training |= {name: final.training[name] for name in CHOICES if name in final.training}


def _with_selectivity(real: Outcome, control: Outcome) -> Outcome:
    value = real.metrics["accuracy"] - control.metrics["accuracy"]
    resampled = real.resampled["accuracy"] - control.resampled["accuracy"]
    return replace(
        real,
        metrics=real.metrics | {"selectivity": value},
        resampled=real.resampled | {"selectivity": resampled},
        units=real.units | {"selectivity": real.units["accuracy"]},
    )


def _spread(folds: Sequence[Outcome]) -> dict[str, float]:
    """The standard deviation over folds."""
    shared = [name for name in folds[0].metrics if all(name in fold.metrics for fold in folds)]
    return {name: stdev(fold.metrics[name] for fold in folds) for name in shared if len(folds) > 1}


@dataclass(frozen=True)
class _Scorer:
    """Makes outcomes into the parts of a result, with their intervals and paired differences."""

    headline: str
    is_sound: bool
    """Otherwise an interval is the bootstrap's plain one."""
    of_words: bool
    cross_validated: bool = False

    def test(self, real: Outcome, rivals: ByRival) -> TestScores:
        scored = {str(name): self._rival(real, rival) for name, rival in rivals.items()}
        paired = {name: scored.pop(name) for name in [*scored] if is_rival_baseline(name)}
        baselines = [
            Baseline(name, self.headline, rival.metrics[self.headline])
            for name, rival in paired.items()
            if self.headline in rival.metrics
        ]
        return TestScores(
            **self._scores(replace(real, baselines=[*real.baselines, *baselines])),
            controls=scored,
            text_only=paired.pop(TEXT_ONLY, None),
            other_baselines=paired,
        )

    def subtask(self, real: Outcome, baselines: ByRival) -> Head:
        subtask = Head(**self._scores(real), training=real.training)
        if baselines:
            subtask.update(self.test(real, baselines))
        return subtask

    def fold(self, outcome: Outcome) -> Fold:
        return Fold(**self._scores(outcome), training=outcome.training)

    def _rival(self, real: Outcome, rival: Outcome) -> Rival:
        name = self.headline
        if name not in real.resampled or name not in rival.resampled:
            return Rival(**self._scores(rival), difference=None)
        gap = real.metrics[name] - rival.metrics[name]
        both = real.resampled[name], rival.resampled[name]
        if self.is_sound and name in real.units:
            paired = score_difference(
                name, gap, *both, real.units[name], cross_validated=self.cross_validated
            )
        else:
            paired = paired_difference(gap, *both)
        return Rival(**self._scores(rival), difference=Difference(**paired._asdict()))

    def _scores(self, outcome: Outcome) -> Scores:
        baselines_of: dict[str, list[str]] = {}
        for baseline in outcome.baselines:
            baselines_of.setdefault(baseline.metric, []).append(baseline.name)
        return Scores(
            metrics=outcome.metrics,
            intervals={name: self._interval(outcome, name) for name in outcome.resampled},
            units=outcome.units,
            baselines={baseline.name: baseline.value for baseline in outcome.baselines},
            baselines_of=baselines_of,
            lower_bounds=outcome.lower_bounds,
        )

    def _interval(self, outcome: Outcome, metric: str) -> list[float]:
        if not (self.is_sound and metric in outcome.units):
            return interval(outcome.resampled[metric])
        return score_interval(
            metric,
            outcome.metrics[metric],
            outcome.resampled[metric],
            outcome.units,
            cross_validated=self.cross_validated,
            of_words=self.of_words,
        )


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def provenance(
    config: Config, files: Mapping[str, str], source: Source | None, run: CellRun
) -> Provenance:
    """What produced a result."""
    fingerprint = source.backbone.fingerprint if source else {}
    cautions = source.backbone.cautions if source else []
    # Groups decide what the bootstrap draws. Under `sound`, `run.test_sets` covers them.
    groups = filter(None, [config.data.group_column] if config.protocol == "paper" else [])
    on_gpu = run.device.type == "cuda"
    return Provenance(
        finished=datetime.now(UTC).isoformat(timespec="seconds"),
        method=METHOD,
        versions=dict(_versions()),
        model_revision=fingerprint.get("revision"),
        backbone=fingerprint,
        model_cautions=list(cautions),
        layer=layer_name(config, source.layer) if source else None,
        data_hashes=dict(files),
        plugins=plugin_digests(config),
        test_set=value_digest([config.task, config.data.feature, run.test_sets, *groups]),
        transfer_sets=run.transfer_sets,
        device=torch.cuda.get_device_name(run.device) if on_gpu else "cpu",
        threads=torch.get_num_threads(),
        precision=precision_of(config.trainer.precision, run.device),
    )
