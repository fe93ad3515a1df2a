"""The pieces that a config can name: tasks, probes, backbones, solvers, scores; and the warnings.

The built-in ones are listed by import path, so that a config is checked before torch loads.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from lightprobe.config.plugins import code_digest, defining_file_digest
from lightprobe.config.schema import FIELDS, Config
from lightprobe.core.errors import UserError
from lightprobe.metrics import TEST_METRICS, Metric

if TYPE_CHECKING:
    from lightprobe.interventions.base import Intervention
    from lightprobe.results.cautions import Rule
    from lightprobe.scores.base import Score
    from lightprobe.solvers.base import Solver

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class TaskEntry:
    target: Any
    """The `Task` class, or its import path."""
    description: str
    """Completes "We probed the model for ..."."""
    keys: frozenset[str]
    """The config keys that it reads, beyond those that all tasks do."""
    controls: Sequence[str]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    required: Sequence[str] = ()
    """The keys of `data` that have to be set."""
    trains: bool = True
    has_classes: bool = True
    """Whether its labels can be classes, as some scores need."""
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
    def is_structural(self) -> bool:
        return "probe.rank" in self.keys

    @property
    def labels_rows(self) -> bool:
        """Whether a label is about a whole text or a span, which is pooled."""
        return "data.tokens" in self.keys

    @property
    def reads_table(self) -> bool:
        return "data.label_column" in self.keys


@dataclass(frozen=True)
class Factory:
    """A class or a function, or its import path."""

    target: Any
    options: Sequence[str] = ()
    """The keys of its config section that it takes as arguments."""
    reads_running_text: bool = False
    code: str | None = None
    pools_tokens: bool = False
    """Of a probe: whether it is given all the tokens of a text, in place of one pooled vector."""


def _keys(section: str, names: str) -> frozenset[str]:
    return frozenset(f"{section}.{name}" for name in names.split())


NETWORK_KEYS = _keys("probe", "hidden layers bottleneck dropout")
_FILES = _keys("data", "name train dev test transfer encoding max_unknown") | {"backbone.layer"}
_TREEBANK = _FILES | NETWORK_KEYS | {"backbone.spacing", "data.false_positive_rate"}
_TREES = _TREEBANK - {"probe.bottleneck", "data.false_positive_rate"} | {"probe.rank"}
_TABLE = _FILES | NETWORK_KEYS | _keys("data", "text_column label_column span_column label_type")
_TABLE |= _keys("data", "group_column split_column cross_validate folds false_positive_rate")
_TABLE |= {"data.minimal_pair"}
_WORDS = _keys("data", "name words encoding")
_LEXICON = _WORDS | NETWORK_KEYS | _keys("data", "level folds run_folds group_folds max_unknown")
_LEXICON |= {"backbone.layer"}

TWINS = ("random", "random_above_embeddings")
_ALL_CONTROLS = ("word_type", "shuffle", *TWINS)
_SURFACE = {
    "scores": ["dibs"],
    "probe.kind": "mlp",
    "probe.layers": 2,
    "trainer.batch_size": 256,
    "trainer.precision": "auto",
}
_HIRAOKA = "as in Hiraoka and Okazaki (2024)"


def _tagging(target: str, description: str, *required: str) -> TaskEntry:
    keys = _TREEBANK | _keys("data", " ".join(required))
    path = f"lightprobe.tasks.tagging:{target}"
    return TaskEntry(path, description, keys, _ALL_CONTROLS, required=required)


def _trees(target: str, what: str) -> TaskEntry:
    description = f"tree {what}, with the structural probe of Hewitt and Manning (2019)"
    path = f"lightprobe.tasks.trees:{target}"
    return TaskEntry(path, description, _TREES, TWINS, has_classes=False)


def _surface(target: str, description: str, own_keys: str = "") -> TaskEntry:
    keys = _LEXICON | _keys("data", own_keys)
    return TaskEntry(f"lightprobe.tasks.{target}", description, keys, ("shuffle", *TWINS), _SURFACE)


TASKS: dict[str, TaskEntry] = {
    "upos": _tagging("UposTask", "universal part-of-speech tags"),
    "xpos": _tagging("XposTask", "the treebank's own part-of-speech tags"),
    "deprel": _tagging("RelationTask", "dependency relations"),
    "feature": _tagging("FeatureTask", "a morphological feature", "feature"),
    "distance": _trees("DistanceTask", "distances"),
    "depth": _trees("DepthTask", "depths"),
    "parse": TaskEntry(
        "lightprobe.tasks.parse:ParseTask",
        "labelled dependency trees, as in DepProbe (Müller-Eberstein et al. 2022)",
        _TREES,
        TWINS,
        has_classes=False,
    ),
    "label": TaskEntry(
        "lightprobe.tasks.table:TableTask",
        "the labels of a table",
        _TABLE
        | {"backbone.pooling", "text_only"}
        | _keys("data", "tokens generation_prompt positive_class"),
        _ALL_CONTROLS,
        required=["train"],
    ),
    "tag": TaskEntry(
        "lightprobe.tasks.tag:TagTask",
        "a tag for each word",
        _TREEBANK - {"backbone.spacing"} | _keys("data", "text_column label_column"),
        _ALL_CONTROLS,
        # The config `table` asks for text_only. Here the look-up baseline is what the text gives.
        defaults={"headline": "auto", "text_only": True},
        required=["train"],
    ),
    "length": replace(
        _surface("length:LengthTask", f"token length, {_HIRAOKA}"), has_classes=False
    ),
    "substring": _surface(
        "substring:SubstringTask",
        f"substrings, {_HIRAOKA}",
        "negatives max_train_pairs max_test_pairs",
    ),
    "character": _surface(
        "character:CharacterTask", f"the character at each position, {_HIRAOKA}", "positions"
    ),
    "presence": _surface(
        "presence:PresenceTask",
        "the presence of each letter, as in Kaushal and Mahowald (2022)",
        "letters",
    ),
    "length_prompt": TaskEntry(
        "lightprobe.tasks.length_prompt:LengthPromptTask",
        f"word length by prompting, {_HIRAOKA}",
        _WORDS | {"prompt"},
        TWINS,
        defaults={"scores": [], "data.limit": 1000},
        trains=False,
    ),
}
PROBES: dict[str, Factory] = {
    "linear": Factory("lightprobe.building.networks:linear", ["bottleneck", "dropout"]),
    "mlp": Factory(
        "lightprobe.building.networks:mlp", ["hidden", "layers", "bottleneck", "dropout"]
    ),
    "attention": Factory(
        "lightprobe.building.networks:attention", ["bottleneck", "dropout"], pools_tokens=True
    ),
}
_TWIN = ("name", "init", "init_seed")
_HF = ("revision", "pooling", "start_token", "dtype", "device_map", "trust_remote_code")
_SITE = ("site", "head")
BACKBONES: dict[str, Factory] = {
    "hf": Factory(
        "backbones:HuggingFaceBackbone", [*_TWIN, *_HF, "max_tokens", "adapter", *_SITE], True
    ),
    "lstm": Factory("backbones:LstmBackbone", [*_TWIN, "vocab", "start", "max_tokens"]),
    "static": Factory("backbones:StaticBackbone", [*_TWIN, "lowercase", "encoding"]),
}
BLENDS = {"mix": Factory("lightprobe.building.mix:Mix")}
SOLVERS = {
    "adam": Factory("lightprobe.solvers.adam:Adam"),
    "adam_fixed": Factory("lightprobe.solvers.adam_fixed:FixedAdam"),
    "exact": Factory("lightprobe.solvers.exact:Exact"),
    "means": Factory("lightprobe.solvers.means:Means"),
}
SCORES = {
    "dibs": Factory("lightprobe.scores.dibs:Dibs"),
    "curve": Factory("lightprobe.scores.curve:LossCurve"),
    "online": Factory("lightprobe.scores.online:OnlineCode"),
    "sdl": Factory("lightprobe.scores.sdl:SurplusLength"),
    "variational": Factory("lightprobe.scores.variational:VariationalLength"),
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
    code: Factory(f"lightprobe.results.rules.{module}:{code}")
    for module, codes in _RULES.items()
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


def plugin_digests(config: Config, as_first_released: bool = False) -> list[str]:
    """Of the code that defines a cell's plugins, so that an edit there makes it a new cell."""
    entries: list[TaskEntry | Factory] = [
        task_entry(config.task),
        probe_entry(config.probe.kind),
        backbone_entry(config.backbone.kind),
        *(SCORES[name] for name in sorted(config.scores)),
    ]
    return [
        (as_first_released and defining_file_digest(entry.target)) or entry.code
        for entry in entries
        if entry.code
    ]
