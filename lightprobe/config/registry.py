"""The pieces that a config can name: tasks, probes, backbones, solvers, scores; and the warnings.

The built-in ones are listed by import path, so that a config is checked before torch loads. The
tasks, whose entries are the longest, are in `config/task_entries.py`.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from lightprobe.config.entries import Factory, TaskEntry
from lightprobe.config.plugins import code_digest
from lightprobe.config.schema import FIELDS, Config
from lightprobe.config.task_entries import TASKS, TWINS
from lightprobe.metrics import TEST_METRICS, Metric
from lightprobe_core.errors import UserError

if TYPE_CHECKING:
    from lightprobe.fitting.solvers import Solver
    from lightprobe.interventions.base import Intervention
    from lightprobe.scores.base import Score
    from lightprobe.views.warnings.evidence import Rule

Entry = TypeVar("Entry")


PROBES: dict[str, Factory] = {
    "linear": Factory("lightprobe.inference.networks:linear", ["bottleneck", "dropout"]),
    "mlp": Factory(
        "lightprobe.inference.networks:mlp", ["hidden", "layers", "bottleneck", "dropout"]
    ),
    "attention": Factory(
        "lightprobe.inference.networks:attention", ["bottleneck", "dropout"], pools_tokens=True
    ),
}
_TWIN = ("name", "init", "init_seed")
_HF = ("revision", "pooling", "start_token", "dtype", "device_map", "trust_remote_code")
_SITE = ("site", "head")
BACKBONES: dict[str, Factory] = {
    "hf": Factory(
        "backbones:HuggingFaceBackbone",
        [*_TWIN, *_HF, "window", "max_tokens", "adapter", *_SITE],
        True,
    ),
    "lstm": Factory("backbones:LstmBackbone", [*_TWIN, "vocab", "start", "max_tokens"]),
    "static": Factory("backbones:StaticBackbone", [*_TWIN, "lowercase", "encoding"]),
}
BLENDS = {"mix": Factory("lightprobe.models:Mix")}
SOLVERS = {
    "adam": Factory("lightprobe.fitting.solvers:Adam"),
    "adam_fixed": Factory("lightprobe.fitting.solvers:FixedAdam"),
    "exact": Factory("lightprobe.fitting.solvers:Exact"),
    "means": Factory("lightprobe.fitting.solvers:Means"),
}
SCORES = {
    "dibs": Factory("lightprobe.scores.dibs:Dibs"),
    "curve": Factory("lightprobe.scores.mdl:LossCurve"),
    "online": Factory("lightprobe.scores.mdl:OnlineCode"),
    "sdl": Factory("lightprobe.scores.mdl:SurplusLength"),
    "variational": Factory("lightprobe.scores.mdl:VariationalLength"),
    "conditional": Factory("lightprobe.scores.conditional:ConditionalInformation"),
    "neurons": Factory("lightprobe.scores.neurons:FewNeurons"),
    "epochs": Factory("lightprobe.scores.epochs:ScoresByEpoch"),
    "mix": Factory("lightprobe.scores.mix:MixWeights"),
}
INTERVENTIONS = {
    "erase": Factory("lightprobe.interventions.erase:Erase"),
    "steer": Factory("lightprobe.interventions.steer:Steer"),
}
METRICS = {metric.name: metric for metric in TEST_METRICS}
"""Apart from those that the scores declare."""
_RULES = {
    "on_scores": "reversed_ranking no_headline not_above_baseline not_above_text "
    "not_above_random low_selectivity",
    "on_data": "small_test_set few_negatives unknown_words skipped_or_replaced test_in_training "
    "near_twins unmarked_punctuation",
    "on_model": "unknown_architecture",
    "on_training": "not_converged best_after_one_epoch",
    "on_interventions": "not_above_control label_not_erased",
}
WARNINGS = {
    code: Factory(f"lightprobe.views.warnings.rules:{code}")
    for codes in _RULES.values()
    for code in codes.split()
}


def register_task(name: str, task: type, *, like: str = "upos") -> None:
    """Let `task: name` run a `Task` class, with the keys, scores and controls of another task."""
    TASKS[name] = replace(task_entry(like), target=task, description=name, code=code_digest(task))


def register_probe(kind: str, make_network: Callable[..., Any]) -> None:
    """Let `probe.kind` name `make_network(inputs, outputs)`, which returns an `nn.Module`.

    It may also take any of `hidden`, `layers`, `bottleneck`, `dropout` and `seed`.
    """
    PROBES[kind] = Factory(
        make_network, _options_of(make_network, "probe"), code=code_digest(make_network)
    )


def register_backbone(kind: str, backbone: Any) -> None:
    """Let `backbone.kind` name a `Backbone` class. Its arguments are named after config keys."""
    options = _options_of(backbone, "backbone")
    BACKBONES[kind] = Factory(backbone, options, backbone.reads_running_text, code_digest(backbone))


def register_score(name: str, score: type[Score]) -> None:
    """Let `scores` name a `Score` class."""
    SCORES[name] = Factory(score, code=code_digest(score))


def register_metric(metric: Metric) -> None:
    """Describe a metric that a plugin's task gives. A score declares its own."""
    METRICS[metric.name] = metric


def register_warning(code: str, rule: Rule) -> None:
    """Have `rule(evidence)` judge every test of every run. Each message it yields is a warning."""
    WARNINGS[code] = Factory(rule)


def _options_of(target: Callable[..., Any], section: str) -> list[str]:
    return [name for name in inspect.signature(target).parameters if f"{section}.{name}" in FIELDS]


def twins_of(config: Config) -> list[str]:
    return [name for name in config.controls if name in TWINS]


def task_entry(name: str) -> TaskEntry:
    return _look_up(TASKS, "task", name)


def probe_entry(kind: str) -> Factory:
    return _look_up(PROBES, "probe.kind", kind)


def backbone_entry(kind: str) -> Factory:
    return _look_up(BACKBONES, "backbone.kind", kind)


def task_of(name: str) -> Any:
    """The `Task` class."""
    return load_target(task_entry(name))


def solver_of(name: str) -> type[Solver]:
    return load_target(_look_up(SOLVERS, "probe.solver", name))


def scores_of(names: Collection[str]) -> dict[str, type[Score]]:
    """Those of these names that are scores, in the order in which results list them."""
    return {name: load_target(entry) for name, entry in SCORES.items() if name in names}


def interventions_of(names: Collection[str]) -> dict[str, type[Intervention]]:
    return {name: load_target(entry) for name, entry in INTERVENTIONS.items() if name in names}


def _look_up(entries: dict[str, Entry], key: str, name: str) -> Entry:
    if name not in entries:
        raise UserError(
            f"{key} must be one of {', '.join(entries)}, not {name!r}. "
            "A module that registers another goes under plugins."
        )
    return entries[name]


def load_target(entry: TaskEntry | Factory) -> Any:
    return pkgutil.resolve_name(entry.target) if isinstance(entry.target, str) else entry.target


def plugin_digests(config: Config) -> list[str]:
    """Of the code that defines a cell's plugins, so that an edit there makes it a new cell."""
    entries: list[TaskEntry | Factory] = [
        task_entry(config.task),
        probe_entry(config.probe.kind),
        backbone_entry(config.backbone.kind),
        *(SCORES[name] for name in sorted(config.scores)),
    ]
    return [entry.code for entry in entries if entry.code]
