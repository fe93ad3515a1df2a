"""From the outcomes of a cell's probes to its result."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from statistics import stdev
from typing import Any

import numpy as np
import torch

from backbones.devices import precision_of
from datamodules.splitting import TRANSFER
from datamodules.vectors.sources import Source
from lightprobe.config.registry import plugin_digests
from lightprobe.config.schema import Config
from lightprobe.inference.from_config import THRESHOLD_METRICS
from lightprobe.models import blend_of
from lightprobe.outcome import Baseline, Outcome
from lightprobe.running.cell_run import TEXT_ONLY, CellRun
from lightprobe.running.merging import CHOICES, merge, pooled
from lightprobe.store.choice import folds_key, other_test_key
from lightprobe.store.definitions import Definitions
from lightprobe.store.files import Results
from lightprobe.store.result import Result
from lightprobe.store.upgrade.results import METHOD
from lightprobe.tasks.base import AnyTask, TrainedTask
from lightprobe.views.warnings.evidence import cautions_for
from lightprobe_core.errors import UserError
from lightprobe_core.storage import value_digest
from probes.metrics.intervals import (
    RESAMPLES,
    interval,
    paired_difference,
    score_difference,
    score_interval,
)
from probes.metrics.ranking import describe_shortfall

ByHead = Mapping[str, Outcome]


def assemble_results(
    config: Config, task: AnyTask, run: CellRun, provenance: dict[str, Any]
) -> tuple[Results, dict[str, np.ndarray]]:
    """The results, and the bootstrap's resamples of each metric."""
    defined, target = Definitions.registered(config.task, config.scores), task.probe_target
    folds = {name: [_of_heads(task, x, defined) for x in own] for name, own in run.outcomes.items()}
    if run.diverged:
        raise UserError(
            f"Training diverged: a loss is not finite. Lower trainer.lr from {config.trainer.lr:g}."
        )
    heads = {name: _by_head(task, own, defined) for name, own in run.outcomes.items()}
    for (name, head), final in run.final.items():
        _take_from_final(heads[name][head], final)
    merged = {
        name: _of_heads(task, heads[name], defined) if task.pools_folds else merge(own, defined)
        for name, own in folds.items()
    }
    real = merged.pop(None)
    if "word_type" in merged and target.headline == "accuracy":
        real = _with_selectivity(real, merged["word_type"])
    headline = _headline(config, task, run, real)
    writer = _Writer(headline, config.protocol == "sound", task.scores_words)
    pooled_writer = replace(writer, cross_validated=task.pools_folds and len(folds[None]) > 1)
    results: dict[str, Any] = {
        "config": asdict(config),
        "provenance": provenance,
        "headline": headline,
        "classes": list(run.classes),
        **pooled_writer.beside_rivals(real, merged),
        "spread": _spread(folds[None]),
        "counts": dict(sorted(run.counts.items())),
        "training": real.training,
        "other_tests": {
            split: writer.beside_rivals(test, {k: x.other_tests[split] for k, x in merged.items()})
            for split, test in real.other_tests.items()
        },
        "heads": {head: pooled_writer.of_part(own) for head, own in heads[None].items() if head},
        "folds": [writer.of_part(fold) for fold in folds[None]] if len(folds[None]) > 1 else [],
        "curves": real.curves,
        "notes": list(task.notes),
        **({"lists": real.lists} if real.lists else {}),
    }
    own_transfers = task.own_transfers if isinstance(task, TrainedTask) else ()
    if own_transfers:
        tests = results["other_tests"]
        tests |= {split: pooled_writer.beside_rivals(real, merged) for split in own_transfers}
        places = [TRANSFER + name for name in config.data.transfer]
        results["other_tests"] = {split: tests[split] for split in [*places, *tests]}
    if run.interventions:
        results["interventions"] = run.interventions
        if len(folds[None]) > 1:
            results["notes"].append("Interventions use the first fold's probe and test rows.")
    for name, control in results["controls"].items():
        control["curves"] = merged[name].curves
    for head, own in results["heads"].items():
        if TEXT_ONLY in heads:
            rivals: dict[str | None, Outcome] = {TEXT_ONLY: heads[TEXT_ONLY][head]}
            own |= pooled_writer.beside_rivals(heads[None][head], rivals)
    results["definitions"] = defined.to_store(results, target.loss_unit)
    results["warnings"] = []
    results["warnings"], notes = cautions_for(
        Result.from_json(results), real.flags, run.leaks, task.expected_counts
    )
    results["notes"] += notes
    resampled = real.resampled | {
        other_test_key(split): test.resampled[headline]
        for split, test in (real.other_tests | dict.fromkeys(own_transfers, real)).items()
        if headline in test.resampled
    }
    if pooled_writer.cross_validated:
        resampled |= _for_nesting(results, run, folds)
    return Result.from_json(results), resampled


def _for_nesting(
    results: Results, run: CellRun, folds: Mapping[str | None, Sequence[Outcome]]
) -> dict[str, np.ndarray]:
    """Give each fold its size and its rivals' scores, from which a nested score is put together.

    Returns the headline's resamples, [folds, resamples], which are NaN for a fold without it.
    """
    for number, fold in enumerate(results["folds"]):
        head = next(iter(run.outcomes[None][number].values()))
        fold["rows"] = len(next(iter(head.predictions.values())))
        fold["rivals"] = {name: rival[number].metrics for name, rival in folds.items() if name}
    missing = np.full(RESAMPLES, np.nan)
    return {
        folds_key(name): np.array(
            [fold.resampled.get(results["headline"], missing) for fold in outcomes], np.float32
        )
        for name, outcomes in folds.items()
    }


def _headline(config: Config, task: AnyTask, run: CellRun, real: Outcome) -> str:
    own = task.probe_target.headline_for(config.headline, run.classes, real.metrics)
    if own not in real.metrics:
        training = next(iter(run.outcomes[None][0].values())).training
        count = training.get("threshold_negatives")
        if own in THRESHOLD_METRICS and count is not None and "threshold" not in training:
            shortfall = describe_shortfall(int(count), config.data.false_positive_rate)
            raise UserError(f"There is no {own}. {shortfall} Set data.false_positive_rate.")
        others = f" It has: {', '.join(real.metrics)}." * bool(real.metrics)
        raise UserError(f"The test split has nothing to score {own} on.{others}")
    return own


def _of_heads(task: AnyTask, heads: ByHead, defined: Definitions) -> Outcome:
    outcome, headline = merge([*heads.values()], defined, of_heads=True), task.probe_target.headline
    for group, chosen in task.probe_target.head_groups(list(heads)).items():
        if chosen:
            part, name = merge([heads[head] for head in chosen], defined), f"{headline}_{group}"
            outcome.metrics[name] = part.metrics[headline]
            outcome.resampled[name] = part.resampled[headline]
            outcome.units[name] = part.units[headline]
            for curve, points in part.curves.items():
                for point, own in zip(outcome.curves[curve], points, strict=False):
                    point |= {name: own[headline]} if headline in own else {}
            outcome.baselines += [
                Baseline(f"{baseline.name}_{group}", name, baseline.value)
                for baseline in part.baselines
                if baseline.metric == headline
            ]
    return outcome


def _by_head(task: AnyTask, folds: Sequence[ByHead], defined: Definitions) -> ByHead:
    join = pooled if task.pools_folds else merge
    names = dict.fromkeys(head for fold in folds for head in fold)
    return {head: join([fold[head] for fold in folds if head in fold], defined) for head in names}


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
class _Writer:
    """Outcomes as JSON."""

    headline: str
    is_sound: bool
    """Otherwise an interval is the bootstrap's plain one."""
    of_words: bool
    cross_validated: bool = False

    def scores(self, outcome: Outcome) -> Results:
        baselines_of: dict[str, list[str]] = {}
        for baseline in outcome.baselines:
            baselines_of.setdefault(baseline.metric, []).append(baseline.name)
        return {
            "metrics": outcome.metrics,
            "intervals": {name: self._interval(outcome, name) for name in outcome.resampled},
            "units": outcome.units,
            "baselines": {baseline.name: baseline.value for baseline in outcome.baselines},
            "baselines_of": baselines_of,
            "lower_bounds": outcome.lower_bounds,
        }

    def of_part(self, outcome: Outcome) -> Results:
        """Of one head or fold."""
        return self.scores(outcome) | {"training": outcome.training}

    def beside_rivals(self, real: Outcome, rivals: Mapping[str | None, Outcome]) -> Results:
        """With each control's scores, and those of the text-only baseline."""
        controls = {str(name): self._against(real, rival) for name, rival in rivals.items()}
        text_only = controls.pop(TEXT_ONLY, None)
        if text_only and (value := text_only["metrics"].get(self.headline)) is not None:
            real = replace(
                real, baselines=[*real.baselines, Baseline(TEXT_ONLY, self.headline, value)]
            )
        return (
            self.scores(real)
            | {"controls": controls}
            | ({TEXT_ONLY: text_only} if text_only else {})
        )

    def _against(self, real: Outcome, rival: Outcome) -> Results:
        """A rival's scores, and the paired difference of the real probe from it."""
        name, difference = self.headline, None
        if name in real.resampled and name in rival.resampled:
            value = real.metrics[name] - rival.metrics[name]
            both = real.resampled[name], rival.resampled[name]
            if self.is_sound and name in real.units:
                paired = score_difference(
                    name, value, *both, real.units[name], cross_validated=self.cross_validated
                )
            else:
                paired = paired_difference(value, *both)
            difference = paired._asdict()
        return self.scores(rival) | {"difference": difference}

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


PACKAGES = (
    "lightprobe",
    "torch",
    "lightning",
    "transformers",
    "torchmetrics",
    "gensim",
    "numpy",
    "numba",
    "scikit-learn",
)


@cache
def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def provenance(
    config: Config, files: Mapping[str, str], source: Source | None, run: CellRun
) -> dict[str, Any]:
    fingerprint = source.backbone.fingerprint if source else {}
    cautions = source.backbone.cautions if source else []
    # Groups decide what the bootstrap draws. Under `sound`, `run.test_sets` covers them.
    groups = filter(None, [config.data.group_column] if config.protocol == "paper" else [])
    on_gpu = run.device.type == "cuda"
    return {
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "method": METHOD,
        "versions": dict(_versions()),
        "model_revision": fingerprint.get("revision"),
        "backbone": fingerprint,
        **({"model_cautions": cautions} if cautions else {}),
        "layer": blend_of(config).name(source.layer) if source else None,
        "data_hashes": files,
        "plugins": plugin_digests(config),
        "test_set": value_digest([config.task, config.data.feature, run.test_sets, *groups]),
        "device": torch.cuda.get_device_name(run.device) if on_gpu else "cpu",
        "threads": torch.get_num_threads(),
        "precision": precision_of(config.trainer.precision, run.device),
    }
