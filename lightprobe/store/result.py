"""A cell's result: the typed content of `results.json`. docs/outputs.md describes each key."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import field
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

from datamodules.formats.class_files import name_of_files
from datamodules.splitting import TRANSFER
from lightprobe.config.schema import SECTIONS, STUDY_KEYS
from lightprobe.metrics import Metric
from lightprobe.store.json_record import JsonRecord

if TYPE_CHECKING:
    from lightprobe.config.schema import Config as _TypedAsConfig
else:
    _TypedAsConfig = object

TEXT_ONLY = "text_only"
"""The name of the baseline that reads only a text's words and characters."""
ASKED = "asked"
LIKELIHOOD = "model_likelihood"
COLUMN = "column:"
"""Opens the name of a baseline that is a column of the table."""

PROMPTS = "prompts:"
"""Among `data_hashes`, the name of the file of `steer.prompts` begins so."""

Points = list[dict[str, float]]
"""A curve. A point's first entry is its place on it."""


def is_rival_baseline(name: str) -> bool:
    """Whether it answers each item, as no trivial guess does, and so is paired with the probe."""
    return name in (TEXT_ONLY, ASKED, LIKELIHOOD) or name.startswith(COLUMN)


class Scores(JsonRecord):
    """What one probe scored on one test."""

    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    units: dict[str, int]
    """By metric, the number of independent groups that its interval rests on."""
    baselines: dict[str, float]
    baselines_of: dict[str, list[str]]
    lower_bounds: list[str]

    def interval(self, metric: str) -> tuple[float, float]:
        """A metric's 95% interval. If it has none, both ends are its value."""
        low, high = self.intervals.get(metric) or (self.metrics[metric], self.metrics[metric])
        return low, high

    def best_baseline(self, metric: Metric) -> tuple[str, float] | None:
        """The name and score of the hardest trivial guess."""
        names = self.baselines_of.get(metric.name, [])
        guesses = [(name, self.baselines[name]) for name in names if not is_rival_baseline(name)]
        return max(guesses, key=lambda guess: metric.sign * guess[1], default=None)


class Difference(JsonRecord):
    """The probe's headline less a rival's, paired on their test set."""

    value: float
    interval: list[float]
    p: float | None


class Rival(Scores):
    """A control, or a baseline that answers each item."""

    difference: Difference | None
    curves: dict[str, Points] = field(default_factory=dict)


class TestScores(Scores):
    """A probe's scores beside those of its rivals."""

    __test__ = False  # For pytest, which goes by the name.

    controls: dict[str, Rival]
    text_only: Rival | None = None
    other_baselines: dict[str, Rival] = field(default_factory=dict)
    """The model's own, and those of columns."""

    @property
    def rival_baselines(self) -> dict[str, Rival]:
        return ({TEXT_ONLY: self.text_only} if self.text_only else {}) | self.other_baselines

    @property
    def rivals(self) -> dict[str, Rival]:
        return self.controls | self.rival_baselines


class Head(TestScores):
    """One of a task's several outputs: a position, a letter or a quantity."""

    controls: dict[str, Rival] = field(default_factory=dict)
    training: dict[str, float]


class Fold(Scores):
    training: dict[str, float]
    rows: int = 0
    """The size of a table's test."""
    rivals: dict[str, dict[str, float]] = field(default_factory=dict)
    """In a table, the metrics of each control and rival baseline."""
    r2_in_whole: dict[str, float] = field(default_factory=dict)
    """By rival, "" being the probe: its R2 against the variance of all the folds' labels."""
    test: str = ""
    """Where it holds out a source, that one's name in `other_tests`."""


class Nested(JsonRecord):
    """In a result whose test scores arise from each fold choosing its own layer."""

    layers: list[int | str | None]
    """Each fold's choice."""
    saved_metrics: dict[str, float]
    """The saved layer's alone."""


class SteeredReply(JsonRecord):
    prompt: str
    strength: float
    """Positive is towards `classes[1]`, and 0 is no edit."""
    control: bool
    text: str
    kl_bits: float
    """KL(clean, edited) of its first token."""


class Effect(JsonRecord):
    """What an intervention did to the model. Its numbers have the names that it gave them."""

    intervals: dict[str, list[float]]
    verdict: str = ""
    """Steering without `steer.answers` has none."""
    reason: str = ""
    by_class: dict[str, "Effect"] = field(default_factory=dict)
    strengths: list["Effect"] = field(default_factory=list)
    replies: list[SteeredReply] = field(default_factory=list)


class Caution(JsonRecord):
    """An entry of `warnings`."""

    code: str
    message: str
    test: str = ""
    """The transfer test that it is about."""

    @property
    def kind(self) -> str:
        """Its code, and after an `@` any transfer test."""
        return f"{self.code}@{self.test.removeprefix(TRANSFER)}" if self.test else self.code


class Provenance(JsonRecord):
    finished: str
    method: int
    """See `upgrade.METHOD`."""
    versions: dict[str, str]
    model_revision: str | None
    backbone: dict[str, Any]
    """The model's fingerprint."""
    chat_template: dict[str, Any] | None = None
    """Its `source`, `date` and `arguments`, if any text was a chat."""
    model_cautions: list[str] = field(default_factory=list)
    layer: int | str | None
    """Counted from the embeddings. A mix of layers has its name, and tensors have none."""
    data_hashes: dict[str, str]
    plugins: list[str]
    test_set: str
    """A digest. Two cells with the same can be compared in pairs."""
    transfer_sets: dict[str, str] = field(default_factory=dict)
    """Likewise, of the rows that were scored in each transfer test."""
    device: str
    threads: int
    precision: str
    seconds: float | None = None
    cells_in_bank: int | None = None


class StoredDefinitions(JsonRecord):
    """`Definitions.stored_in` reads these."""

    metrics: dict[str, dict[str, Any]]
    curves: dict[str, dict[str, Any]]
    tasks: dict[str, str]
    scores: dict[str, str]
    loss_unit: str


class Settings(JsonRecord, _TypedAsConfig):  # type: ignore[misc]  # Only Config is frozen.
    """A result's config. It has the fields of `Config`, as in `config.backbone.layer`."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        sections = {name: JsonRecord.from_json(stored[name]) for name in SECTIONS}
        return super().from_json({**stored, **sections})


class Result(TestScores):
    """All that one cell measured. The scores that it inherits are those of its test split.

    It is a dict whose keys are also attributes, such as `result.provenance.layer`. docs/outputs.md
    lists them.
    """

    format: int | None = None
    id: str = ""
    """Like `format` and `file_sizes`, it is given when the result is stored."""
    config: Settings
    provenance: Provenance
    headline: str
    classes: list[str]
    spread: dict[str, float]
    counts: dict[str, int]
    training: dict[str, float]
    other_tests: dict[str, TestScores]
    heads: dict[str, Head]
    folds: list[Fold]
    curves: dict[str, Points]
    notes: list[str]
    lists: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    interventions: dict[str, Effect] = field(default_factory=dict)
    definitions: StoredDefinitions
    warnings: list[Caution]
    file_sizes: dict[str, int] = field(default_factory=dict)
    older: list[str] = field(default_factory=list)
    """Never stored: what has been corrected since it was made."""
    nested: Nested | None = None
    """Never stored. Where a study's scores are nested, it has each fold's choice in `layers`, and
    the saved layer's own scores in `saved_metrics`."""

    @property
    def score(self) -> float:
        """The value of the headline."""
        return self.metrics[self.headline]

    @property
    def is_sound(self) -> bool:
        return self.config.protocol == "sound"

    @property
    def is_table(self) -> bool:
        return "test_examples" in self.counts

    def is_training_file(self, test: str) -> bool:
        """Whether this transfer test is the training file, for which the test split stands."""
        return test == TRANSFER + name_of_files(self.config.data.train or "")


def dotted_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `config` of a result, by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if name in SECTIONS else {name: value}
    return flat


def file_name(test: str) -> str:
    """Of a transfer test."""
    return PurePath(test.removeprefix(TRANSFER)).name


def is_mix(layer: object) -> bool:
    """A result has its layer's number, or the name of its mix of layers."""
    return isinstance(layer, str)


def describe_layer(layer: object) -> str:
    return f"a {layer} of layers" if is_mix(layer) else f"layer {layer}"


def describe_place(result: Result) -> str:
    """Such as "layer 3", "layer 3, head 7" or "a mix of layers, site mlp"."""
    place, backbone = describe_layer(result.provenance.layer), result.config.backbone
    if backbone.head is not None:
        return f"{place}, head {backbone.head}"
    return place if backbone.site == "residual" else f"{place}, site {backbone.site}"


def config_columns(result: Result) -> dict[str, Any]:
    """By dotted key. `backbone.layer` is counted from the embeddings, however it was given."""
    flat = dotted_config(result.config)
    # A mix of layers brings a score of its own name, which is no further setting.
    flat["scores"] = [name for name in flat["scores"] if name != flat["backbone.layer"]]
    flat["backbone.layer"] = result.provenance.layer
    mappings = {name: value for name, value in flat.items() if isinstance(value, dict)}
    flat |= {name: json.dumps(value, ensure_ascii=False) for name, value in mappings.items()}
    return {
        name: " ".join(map(str, value)) if isinstance(value, list) else value
        for name, value in flat.items()
        if name not in STUDY_KEYS
    }


def score_columns(result: Result) -> dict[str, Any]:
    """Every score in one flat row, as `results.csv` has them."""
    row: dict[str, Any] = dict(result.metrics)
    for name, (low, high) in result.intervals.items():
        row |= {f"{name}_low": low, f"{name}_high": high}
    row |= {f"{name}_fold_sd": value for name, value in result.spread.items()}
    row |= {f"{name}_is_lower_bound": True for name in result.lower_bounds}
    row |= {f"baseline.{name}": value for name, value in result.baselines.items()}
    controls = {f"control.{name}": control for name, control in result.controls.items()}
    for name, scores in (*controls.items(), *result.other_tests.items()):
        row |= {f"{name}.{metric}": value for metric, value in scores.metrics.items()}
    row |= effect_columns(result)
    row["layer"] = result.provenance.layer
    row |= {key: result.training.get(key) for key in ("dev_loss", "epochs")}
    if "penalty" in result.training:
        row["penalty"] = result.training["penalty"]
    return row


def effect_columns(result: Result) -> dict[str, Any]:
    """`erase.damage_bits`, and after an `@` the same for one class or strength."""
    row: dict[str, Any] = {}
    for name, effect in result.interventions.items():
        parts = {"": effect} | {f"@{label}": part for label, part in effect.by_class.items()}
        parts |= {f"@{part['strength']:g}": part for part in effect.strengths}
        for suffix, part in parts.items():
            row |= {f"{name}.{key}{suffix}{end}": value for key, end, value in _numbers(part)}
    return row


def _numbers(effect: Effect) -> Iterator[tuple[str, str, Any]]:
    for key, value in effect.items():
        if isinstance(value, int | float | str) and key != "strength":
            yield key, "", value
        for end, bound in zip(("_low", "_high"), effect.intervals.get(key, ()), strict=False):
            yield key, end, bound
