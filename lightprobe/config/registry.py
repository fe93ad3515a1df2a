"""The pieces that a config can name: probes, backbones, solvers, scores, interventions, warnings.

A built-in piece is listed by its import path, with the keys that it reads. So a config is checked
before torch loads, and nothing here imports the code above it. The tasks are in `task_entries.py`.
Plugins add to these tables through the `register_*` functions.
"""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from lightprobe.config import backbone_keys, schema
from lightprobe.config.plugins import code_digest
from lightprobe.config.schema import FIELDS, Config, keys_of
from lightprobe.config.task_entries import TASKS, TWINS, TaskEntry
from lightprobe.metrics import TEST_METRICS, Metric
from lightprobe_core.errors import UserError

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Piece:
    """All that is known of a piece without importing it."""

    target: Any
    """A class or a function, or its import path."""
    keys: frozenset[str] = frozenset()
    """The config keys that it reads."""
    reads_running_text: bool = False
    """Of a backbone: whether it tokenises a string, so that the spaces between words matter."""
    pools_tokens: bool = False
    """Of a probe: whether it is given all the tokens of a text, in place of one pooled vector."""
    code: str | None = None
    """A plugin's digest, taken when it registers."""

    @property
    def options(self) -> list[str]:
        """Of a probe or a backbone: the names of the arguments that take the values of its keys."""
        return sorted(name.rpartition(".")[2] for name in self.keys)


PROBES: dict[str, Piece] = {
    "linear": Piece("lightprobe.inference.networks:linear", keys_of(schema.LinearKeys)),
    "mlp": Piece("lightprobe.inference.networks:mlp", keys_of(schema.MlpKeys)),
    "attention": Piece(
        "lightprobe.inference.networks:attention", keys_of(schema.LinearKeys), pools_tokens=True
    ),
    "rolling": Piece(
        "lightprobe.inference.networks:rolling", keys_of(schema.LinearKeys), pools_tokens=True
    ),
}
BACKBONES: dict[str, Piece] = {
    "hf": Piece(
        "backbones:HuggingFaceBackbone",
        keys_of(backbone_keys.HuggingFaceKeys),
        reads_running_text=True,
    ),
    "lstm": Piece("backbones:LstmBackbone", keys_of(backbone_keys.LstmKeys)),
    "static": Piece("backbones:StaticBackbone", keys_of(backbone_keys.StaticKeys)),
}
SOLVERS = {
    "adam": Piece("lightprobe.fitting.solvers:ADAM", keys_of(schema.EarlyStopKeys)),
    "adam_fixed": Piece("lightprobe.fitting.solvers:ADAM_FIXED"),
    "exact": Piece("lightprobe.fitting.solvers:EXACT", keys_of(schema.ExactKeys)),
    "means": Piece("lightprobe.fitting.solvers:MEANS"),
}
SCORES = {
    "dibs": Piece("lightprobe.scores.dibs:Dibs", keys_of(schema.DibsKeys)),
    "curve": Piece("lightprobe.scores.mdl:LossCurve"),
    "online": Piece("lightprobe.scores.mdl:OnlineLength"),
    "sdl": Piece("lightprobe.scores.mdl:SurplusLength", keys_of(schema.SdlKeys)),
    "variational": Piece(
        "lightprobe.scores.mdl:VariationalLength", keys_of(schema.VariationalKeys)
    ),
    "conditional": Piece("lightprobe.scores.conditional:ConditionalInformation"),
    "neurons": Piece("lightprobe.scores.neurons:FewNeurons"),
    "epochs": Piece("lightprobe.scores.epochs:ScoresByEpoch"),
    "mix": Piece("lightprobe.scores.mix:MixWeights"),
}
INTERVENTIONS = {
    "erase": Piece("lightprobe.interventions.erase:Erase"),
    "steer": Piece("lightprobe.interventions.steer:Steer", keys_of(schema.SteerConfig)),
}
METRICS = {metric.name: metric for metric in TEST_METRICS}
"""Apart from those that the scores declare."""
WARNINGS = {
    code: Piece(f"lightprobe.store.evidence:{code}")
    for code in (
        *("reversed_ranking", "no_headline", "not_above_baseline"),
        *("not_above_text", "not_above_rival", "not_above_random"),
    )
} | {
    code: Piece(f"lightprobe.views.warnings.rules:{code}")
    for code in (
        *("low_selectivity", "small_test_set", "few_negatives", "unknown_words"),
        *("skipped_or_replaced", "test_in_training", "near_duplicates", "unmarked_punctuation"),
        *("unknown_architecture", "not_converged", "best_after_one_epoch"),
        *("not_above_control", "label_not_erased"),
        *("no_background", "false_alarms"),
    )
}


def register_task(name: str, task: type, *, like: str = "upos") -> None:
    """Let `task: name` run a `Task` class, with the keys, scores and controls of another task."""
    TASKS[name] = replace(task_entry(like), target=task, description=name, code=code_digest(task))


def register_probe(kind: str, make_network: Callable[..., Any]) -> None:
    """Let `probe.kind` name `make_network(inputs, outputs)`, which returns an `nn.Module`.

    It may also take any of `hidden`, `layers`, `bottleneck`, `dropout` and `seed`.
    """
    PROBES[kind] = Piece(
        make_network, _keys_taken(make_network, "probe"), code=code_digest(make_network)
    )


def register_backbone(kind: str, backbone: Any) -> None:
    """Let `backbone.kind` name a `Backbone` class. Its arguments are named after config keys."""
    BACKBONES[kind] = Piece(
        backbone,
        _keys_taken(backbone, "backbone"),
        reads_running_text=backbone.reads_running_text,
        code=code_digest(backbone),
    )


def register_score(name: str, score: type) -> None:
    """Let `scores` name a `Score` class."""
    SCORES[name] = Piece(score, code=code_digest(score))


def register_metric(metric: Metric) -> None:
    """Describe a metric that a plugin's task gives. A score declares its own."""
    METRICS[metric.name] = metric


def register_warning(code: str, rule: Callable[[Any], Iterable[str]]) -> None:
    """Have `rule(evidence)` judge every test of every run. Each message it yields is a warning."""
    WARNINGS[code] = Piece(rule)


def _keys_taken(target: Callable[..., Any], section: str) -> frozenset[str]:
    names = (f"{section}.{name}" for name in inspect.signature(target).parameters)
    return frozenset(name for name in names if name in FIELDS)


def pieces_chosen_by(choice: str) -> Mapping[str, TaskEntry | Piece]:
    """The table that a config key chooses from."""
    tables: dict[str, Mapping[str, TaskEntry | Piece]] = {
        "task": TASKS,
        "backbone.kind": BACKBONES,
        "probe.kind": PROBES,
        "probe.solver": SOLVERS,
        "scores": SCORES,
        "interventions": INTERVENTIONS,
    }
    return tables[choice]


def twins_of(config: Config) -> list[str]:
    return [name for name in config.controls if name in TWINS]


def task_entry(name: str) -> TaskEntry:
    return _look_up(TASKS, "task", name)


def probe_entry(kind: str) -> Piece:
    return _look_up(PROBES, "probe.kind", kind)


def backbone_entry(kind: str) -> Piece:
    return _look_up(BACKBONES, "backbone.kind", kind)


def solver_entry(name: str) -> Piece:
    return _look_up(SOLVERS, "probe.solver", name)


def task_of(name: str) -> Any:
    """The `Task` class."""
    return load_target(task_entry(name))


def solver_of(name: str) -> Any:
    """The `Solver` of that name."""
    return load_target(solver_entry(name))


def scores_of(names: Collection[str]) -> dict[str, Any]:
    """The `Score` classes among these names, in the order in which results list them."""
    return {name: load_target(entry) for name, entry in SCORES.items() if name in names}


def interventions_of(names: Collection[str]) -> dict[str, Any]:
    return {name: load_target(entry) for name, entry in INTERVENTIONS.items() if name in names}


def _look_up(entries: dict[str, Entry], key: str, name: str) -> Entry:
    if name not in entries:
        raise UserError(
            f"{key} must be one of {', '.join(entries)}, not {name!r}. "
            "A module that registers another goes under plugins."
        )
    return entries[name]


def load_target(entry: TaskEntry | Piece) -> Any:
    return pkgutil.resolve_name(entry.target) if isinstance(entry.target, str) else entry.target


def plugin_digests(config: Config) -> list[str]:
    """Of the code that defines a cell's plugins, so that an edit there makes it a new cell."""
    entries: list[TaskEntry | Piece] = [
        task_entry(config.task),
        probe_entry(config.probe.kind),
        backbone_entry(config.backbone.kind),
        *(SCORES[name] for name in sorted(config.scores)),
    ]
    return [entry.code for entry in entries if entry.code]
