"""The typed `Config`, and the lists of keys that follow from it. docs/config.md is made from here.

A key is one field, in the dataclass of the piece that reads it. A section of the config inherits
the keys of all its pieces, and declares those that every cell reads. The two large sections are in
`data_keys.py` and `backbone_keys.py`, and `keys.py` explains what a field can say.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass, replace
from inspect import get_annotations
from operator import attrgetter
from typing import Any, Final, Literal

from lightprobe.config.backbone_keys import BackboneConfig
from lightprobe.config.data_keys import DataConfig
from lightprobe.config.keys import Key, fit_key, key, read_by, seed_key, step_key, study_key

MIX: Final = "mix"
"""In place of a layer's number, a learned mix of them all."""

# probe


@read_by("probe.kind")
class LinearKeys:
    """A network's function takes the keys of its dataclass as arguments."""

    bottleneck: int | None = step_key(None, "The rank of a low-rank classifier.", least=1)
    dropout: float = step_key(0.0, "On the input of each layer.", least=0, below=1)


@read_by("probe.kind")
class MlpKeys(LinearKeys):
    hidden: int | None = fit_key(
        None, "An MLP's width: by default 256, or the task's own.", least=1
    )
    layers: int = fit_key(1, "An MLP's hidden layers.", least=1, below=101)


@read_by("task")
class StructuralKeys:
    rank: int = fit_key(64, "Of a structural probe.", least=1)


@read_by("probe.solver")
class ExactKeys:
    penalty: Literal["auto"] | float | list[float] = fit_key(
        "auto", "The L2 penalty of `exact`, or several to choose from on dev.", least=1e-12
    )


@dataclass(frozen=True)
class ProbeConfig(ExactKeys, StructuralKeys, MlpKeys):
    kind: str = key(
        "linear",
        "`linear`, `mlp`, `attention` or `rolling` over a text's tokens, or a plugin's.",
        needs="training",
        holds="name",
    )
    solver: str = key(
        "adam",
        "`adam`, `adam_fixed` (no early stop), `exact` (linear), `means` (two classes) or `auto`.",
        needs="training",
        holds="name",
    )
    weight_decay: float = step_key(0.0, "Adam's L2 penalty.", least=0, affects="member")


# trainer


@read_by("probe.solver")
class EarlyStopKeys:
    patience: int = step_key(4, "Stop after this many such epochs in a row.", least=1)


@read_by("scores")
class DibsKeys:
    dibs_every_step: bool = step_key(False, "Record the test loss after every step.")


@read_by("scores")
class VariationalKeys:
    variational_epochs: int = step_key(200, "Of the fit behind the variational code.", least=1)


@read_by("scores")
class SdlKeys:
    sdl_threshold: float = fit_key(0.5, "The loss, in bits, that `sdl` measures down to.", least=0)


@dataclass(frozen=True)
class TrainerConfig(SdlKeys, VariationalKeys, DibsKeys, EarlyStopKeys):
    max_epochs: int = step_key(40, "Also sets the span of DIBS.", least=1)
    batch_size: int = step_key(24, "Sentences, rows, words or pairs in a step.", least=1)
    lr: float = step_key(
        0.001, "Halved after each epoch without a new best dev loss.", least=1e-12, affects="member"
    )
    min_steps: int = step_key(
        50, "A small training set repeats up to this in an epoch.", least=1, paper=1
    )
    precision: Literal["auto", "float32", "bfloat16"] = step_key(
        "float32", "Of the probe's products. `auto` is bfloat16 on a GPU that has it."
    )
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = key(
        "auto", "A GPU, if there is one.", affects="execution"
    )
    bank_memory_gb: float = fit_key(
        2.0, "For the weights and optimiser of one bank.", least=0, affects="execution"
    )
    save_probe: bool = fit_key(True, "Write `probe.safetensors`.")


# The other sections, and the top level


@read_by("task")
class AskConfig:
    prompt: str | None = key(
        None, "A question about a row's `{columns}`. The model's answer is a baseline."
    )
    answers: dict[str, str] = key({}, "For each class, the reply that shows it.")


@read_by("interventions")
class SteerConfig:
    answers: dict[str, str] = key({}, "For each of two classes, the continuation that shows it.")
    strengths: list[float] = key(
        [1.0], "Multiples of the distance between the class means.", affects="fit"
    )
    prompts: str | None = key(None, "A file of prompts to answer under each edit.", holds="path")
    max_new_tokens: int | None = key(None, "Of each reply. Null is 32.", least=1, affects="fit")


@dataclass(frozen=True)
class ClusterConfig:
    address: str | None = study_key(None, "Of a running Dask scheduler.")
    slurm: dict[str, Any] = study_key({}, "Arguments of dask-jobqueue's `SLURMCluster`.")


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = study_key(
        "auto", "`auto` follows `WANDB_MODE`, or is online only when you are logged in."
    )
    project: str | None = study_key(None, "By default, `WANDB_PROJECT` or `lightprobe`.")
    entity: str | None = study_key(None, "Your team.")
    group: str | None = study_key(None, "By default, the name of a study's output folder.")
    tags: list[str] = study_key([], "On every run.")


@read_by("task")
class PromptKeys:
    prompt: str = key(
        "The number of characters in {word} is {answer}.", "For `length_prompt`.", role="question"
    )


@read_by("task")
class TextBaselineKeys:
    text_only: bool = fit_key(
        False, "Fit a baseline to the words and characters of a table's texts."
    )


@dataclass(frozen=True)
class Config(TextBaselineKeys, PromptKeys):
    """One cell of an experiment, with every default filled in."""

    task: str = key("upos", "What to predict.", holds="name", role="apart")
    protocol: Literal["sound", "paper"] = key(
        "sound", "`paper` follows the papers where they mislead.", role="question"
    )
    data: DataConfig = field(default_factory=DataConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    scores: list[str] = key(
        ["dibs", "online", "curve"],
        "Also `variational`, `sdl`, `conditional`, `neurons`, `epochs`.",
        holds="name",
        role="apart",
        is_unordered=True,
    )
    controls: list[str] = key(
        [],
        "`word_type`, `shuffle`, `random`, `random_above_embeddings`.",
        affects="member",
        holds="name",
        role="apart",
        is_unordered=True,
    )
    interventions: list[str] = key(
        [], "`erase`, `steer`: whether the model uses the label.", holds="name", is_unordered=True
    )
    ask: AskConfig = field(default_factory=AskConfig)
    steer: SteerConfig = field(default_factory=SteerConfig)
    headline: str | None = fit_key(
        None,
        "The metric that leads. `auto` is `auroc` for two classes, and `r2` for quantities.",
        holds="name",
        role="question",
    )
    seed: int = seed_key(
        0,
        "Of the probe's first weights, batches, portions and controls.",
        affects="fit",
        role="apart",
    )
    grid: dict[str, Any] = study_key({}, "Keys with lists of values. Each combination is a cell.")
    workers: int | Literal["auto"] = study_key(
        1, "Processes or SLURM jobs. `auto` is one per GPU.", least=1
    )
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    shard: str | None = study_key(None, "`i/n` runs part i of n, counted from 0.")
    plugins: list[str] = study_key([], "Modules or `.py` files that register pieces of your own.")
    output: str | None = study_key(None, "A folder. By default, `runs/` and the config's name.")
    rerun_older: bool = study_key(True, "Run again the stored cells that are from an older method.")
    wandb: WandbConfig = field(default_factory=WandbConfig)


def _declared(section: type, prefix: str = "") -> Iterator[tuple[str, Key]]:
    """From the general to the particular, which is the order in which tables name settings."""
    owners = {name: base for base in section.__mro__ for name in get_annotations(base)}
    choices = {name: vars(owner).get("read_by") for name, owner in owners.items()}
    for declared in sorted(
        fields(section), key=lambda f: (f.name != "kind", bool(choices[f.name]))
    ):
        name, kind = declared.name, declared.type
        if isinstance(kind, type) and is_dataclass(kind):
            yield from _declared(kind, f"{name}.")
            continue
        traits = declared.metadata["key"]
        role = traits.role or ("question" if section is DataConfig else "setting")
        yield (
            prefix + name,
            replace(traits, role=role, type=kind, owner=owners[name], read_by=choices[name]),
        )


FIELDS = dict(_declared(Config))
"""By dotted key."""
SECTIONS: dict[str, Any] = {f.name: f.type for f in fields(Config) if is_dataclass(f.type)}
DEFAULTS = {name: declared.default for name, declared in FIELDS.items()}
PAPER_PROTOCOL = {
    name: declared.paper for name, declared in FIELDS.items() if declared.paper is not None
}


def keys_of(*owners: type) -> frozenset[str]:
    """The dotted keys of these dataclasses."""
    return frozenset(
        name
        for name, declared in FIELDS.items()
        if any(issubclass(owner, declared.owner) for owner in owners)
    )


def keys_affecting(*effects: str) -> frozenset[str]:
    """See `Key.affects`."""
    return frozenset(name for name, declared in FIELDS.items() if declared.affects in effects)


def keys_holding(*contents: str) -> frozenset[str]:
    """See `Key.holds`."""
    return frozenset(name for name, declared in FIELDS.items() if declared.holds in contents)


STUDY_KEYS = keys_affecting("study")
NEUTRAL_KEYS = keys_affecting("study", "execution")
"""Changing one does not make a cell another experiment."""


def flatten(config: Config) -> dict[str, Any]:
    """By dotted key."""
    return dict(zip(FIELDS, attrgetter(*FIELDS)(config), strict=True))


def sections_of(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested dicts, which is how a config is written and stored."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        section, _, last = name.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[last] = value
    return tree


def to_dict(config: Config) -> dict[str, Any]:
    """As `dataclasses.asdict`, but in the order of `FIELDS`."""
    return sections_of(deepcopy(flatten(config)))


def assemble(flat: dict[str, Any]) -> Config:
    """The inverse of `flatten`. A missing key takes the schema's default."""
    tree = sections_of(flat)
    return Config(**tree | {name: kind(**tree.get(name, {})) for name, kind in SECTIONS.items()})
