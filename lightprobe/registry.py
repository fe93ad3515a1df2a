"""The tasks, probes and backbones that a config can name.

The built-in ones are listed by import path, so that a config is checked before torch loads.
"""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lightprobe.config.plugins import code_digest
from lightprobe.config.schema import FIELDS, Config
from lightprobe.core.errors import UserError

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class TaskEntry:
    target: Any
    """The `Task` class, or its import path."""
    keys: frozenset[str]
    """The config keys that it reads, beyond those that all tasks do."""
    scores: Sequence[str]
    controls: Sequence[str]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    required: Sequence[str] = ()
    """The keys of `data` that have to be set."""
    trains: bool = True
    code: str | None = None
    """A plugin's digest, taken when it registers."""

    @property
    def reads_lexicon(self) -> bool:
        """Whether it probes single tokens or words, in folds."""
        return "data.level" in self.keys

    def reads_embeddings(self, level: str) -> bool:
        """Whether, at this `data.level`, it reads only the backbone's table of tokens."""
        return self.reads_lexicon and level == "subword"

    @property
    def reads_table(self) -> bool:
        return "data.label_column" in self.keys


@dataclass(frozen=True)
class Factory:
    """A backbone's class, or the function that makes a probe's network."""

    target: Any
    options: Sequence[str]
    """The keys of its config section that it takes as arguments."""
    reads_running_text: bool = False
    code: str | None = None


def _keys(section: str, names: str) -> frozenset[str]:
    return frozenset(f"{section}.{name}" for name in names.split())


NETWORK_KEYS = _keys("probe", "hidden layers bottleneck dropout")
_FILES = _keys("data", "name train dev test transfer encoding max_unknown") | {"backbone.layer"}
_TREEBANK = _FILES | NETWORK_KEYS | {"backbone.spacing"}
_TREES = _TREEBANK - {"probe.bottleneck"} | {"probe.rank"}
_TABLE = _FILES | NETWORK_KEYS | _keys("data", "text_column label_column span_column label_type")
_WORDS = _keys("data", "name words encoding")
_LEXICON = _WORDS | NETWORK_KEYS | _keys("data", "level folds run_folds group_folds max_unknown")
_LEXICON |= {"backbone.layer"}

TWINS = ("random", "random_above_embeddings")
ANY_LOSS = ("dibs", "online", "curve")
_CROSS_ENTROPY = (*ANY_LOSS, "variational", "sdl", "conditional")
_ALL_CONTROLS = ("word_type", "shuffle", *TWINS)
_SURFACE = {
    "scores": ["dibs"],
    "probe.kind": "mlp",
    "probe.layers": 2,
    "trainer.batch_size": 256,
    "trainer.precision": "auto",
}


def _tagging(target: str, *required: str) -> TaskEntry:
    keys = _TREEBANK | _keys("data", " ".join(required))
    return TaskEntry(
        f"lightprobe.tasks.{target}", keys, _CROSS_ENTROPY, _ALL_CONTROLS, {}, required
    )


def _surface(target: str, own_keys: str, scores: Sequence[str] = _CROSS_ENTROPY) -> TaskEntry:
    keys = _LEXICON | _keys("data", own_keys)
    return TaskEntry(f"lightprobe.tasks.{target}", keys, scores, ("shuffle", *TWINS), _SURFACE)


TASKS: dict[str, TaskEntry] = {
    "upos": _tagging("tagging:UposTask"),
    "xpos": _tagging("tagging:XposTask"),
    "deprel": _tagging("tagging:RelationTask"),
    "feature": _tagging("tagging:FeatureTask", "feature"),
    "distance": TaskEntry("lightprobe.tasks.trees:DistanceTask", _TREES, ANY_LOSS, TWINS),
    "depth": TaskEntry("lightprobe.tasks.trees:DepthTask", _TREES, ANY_LOSS, TWINS),
    "label": TaskEntry(
        "lightprobe.tasks.label:TableTask",
        _TABLE | {"backbone.pooling"},
        _CROSS_ENTROPY,
        _ALL_CONTROLS,
        required=["train"],
    ),
    "length": _surface("length:LengthTask", "", ANY_LOSS),
    "substring": _surface("substring:SubstringTask", "negatives max_train_pairs max_test_pairs"),
    "character": _surface("character:CharacterTask", "positions"),
    "presence": _surface("presence:PresenceTask", "letters"),
    "length_prompt": TaskEntry(
        "lightprobe.tasks.length_prompt:LengthPromptTask",
        _WORDS | {"prompt"},
        scores=(),
        controls=TWINS,
        defaults={"scores": [], "data.limit": 1000},
        trains=False,
    ),
}
PROBES: dict[str, Factory] = {
    "linear": Factory("lightprobe.building.networks:linear", ["bottleneck", "dropout"]),
    "mlp": Factory(
        "lightprobe.building.networks:mlp", ["hidden", "layers", "bottleneck", "dropout"]
    ),
}
_TWIN = ("name", "init", "init_seed")
_HF = ("revision", "pooling", "start_token", "dtype", "device_map", "trust_remote_code")
BACKBONES: dict[str, Factory] = {
    "hf": Factory("backbones:HuggingFaceBackbone", [*_TWIN, *_HF, "max_tokens"], True),
    "lstm": Factory("backbones:LstmBackbone", [*_TWIN, "vocab", "start", "max_tokens"]),
    "static": Factory("backbones:StaticBackbone", [*_TWIN, "lowercase", "encoding"]),
}


def register_task(name: str, task: type, *, like: str = "upos") -> None:
    """Let `task: name` run a `Task` class, with the keys, scores and controls of another task."""
    TASKS[name] = replace(task_entry(like), target=task, code=code_digest(task))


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
    ]
    return [entry.code for entry in entries if entry.code]
