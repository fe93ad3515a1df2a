"""Every config key, with its type, default and meaning. docs/config.md is made from this file."""

from dataclasses import dataclass, field, fields, is_dataclass
from operator import attrgetter
from typing import Any, Final, Literal

MIX: Final = "mix"
"""In place of a layer's number, a learned mix of them all."""


def key(default: Any, doc: str, *, least: float | None = None, below: float | None = None) -> Any:
    metadata = {"doc": doc, "least": least, "below": below}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def seed_key(default: int | None, doc: str) -> Any:
    return key(default, doc, least=0, below=2**32)


@dataclass(frozen=True)
class DataConfig:
    name: str | None = key(None, "`sample`, a treebank, or a word list. Paths win over it.")
    train: str | None = key(None, "A CoNLL-U file or a table. Alone, it is split three ways.")
    dev: str | None = key(None, "The file that steers the rate and the early stop.")
    test: str | None = key(None, "The file that is scored.")
    transfer: list[str] = key([], "Further treebanks or files to test the same probe on.")
    limit: int | None = key(
        None,
        "A treebank's first N sentences in each split, or a sample of N rows or words.",
        least=1,
    )
    encoding: str = key("utf-8", "Of your own files.")
    seed: int = seed_key(0, "Of splits, folds and samples, which stay the same across `seed`.")
    standardise: bool = key(True, "Scale features by the training data's mean and deviation.")
    max_unknown: float = key(0.5, "A larger share of unknown words is an error.", least=0)
    feature: str | None = key(None, "The morphological feature to probe, such as `Number`.")
    text_column: str | list[str] = key("text", "A name or position, or two for a pair of texts.")
    label_column: str | list[str] = key("label", "The label's column, or several of quantities.")
    group_column: str | None = key(
        None,
        "Rows that share its value stay together. Null finds related rows; `''` finds only copies.",
    )
    split_column: str | None = key(None, "Holds each row's split. By default `split`, if there.")
    cross_validate: Literal["auto"] | bool = key(
        "auto", "Test every row of a table. `auto`: under 2,000 rows, with no test of its own."
    )
    positive_class: str | None = key(
        None, "Of two, the one to flag. Inferred for 0/1, false/true, no/yes and negative/positive."
    )
    require_positive_class: bool = key(False, "Refuse two classes if neither is known to be it.")
    false_positive_rate: float = key(0.01, "At which `recall_at_fpr` is taken.", least=0, below=1)
    span_column: str | list[str] = key(
        "span", "Holds the marked word or phrase. Two for two spans."
    )
    minimal_pair: list[str] = key([], "Two columns of texts: the positive class, then the other.")
    label_type: Literal["auto", "classes", "numbers"] = key("auto", "How to read the labels.")
    tokens: str | None = key(None, "Pool `all` tokens or a role's, such as `user`, not words.")
    generation_prompt: bool = key(False, "End each chat with the opening of the model's reply.")
    level: Literal["subword", "word"] = key("subword", "A model's vocabulary, or a word list.")
    words: str | None = key(None, "A word list of your own.")
    folds: int = key(5, "Of cross-validation. A word list has 10.", least=2)
    run_folds: int | None = key(None, "Run only the first N folds.", least=1)
    group_folds: bool = key(True, "Keep spellings that differ only in case in one fold.")
    negatives: Literal["random", "length_matched"] = key("random", "For substring training.")
    max_train_pairs: int = key(2_000_000, "Above this, training pairs are sampled.", least=2)
    max_test_pairs: int = key(5_000_000, "Above this, test negatives are sampled.", least=2)
    positions: int = key(10, "Characters to predict from each end.", least=1, below=1001)
    letters: str | None = key(None, "For `presence`. By default, the 26 commonest.")


@dataclass(frozen=True)
class BackboneConfig:
    kind: str = key("hf", "`hf`, `lstm`, `static`, or a plugin's.")
    name: str | None = key(None, "A hub id, folder or file. Required.")
    layer: int | Literal["mix"] = key(
        -1, "0 is the embeddings, -1 the top, and `mix` a learned mix. A grid may say `all`."
    )
    site: str = key(
        "residual", "In a layer's block: `attention`, `mlp`, `head`, or a module's path."
    )
    head: int | None = key(None, "With `site: head`: one, from 0. A grid may say `all`.", least=0)
    init: Literal["pretrained", "random", "random_above_embeddings"] = key(
        "pretrained", "The model's own weights, or a random twin's."
    )
    init_seed: int | None = seed_key(None, "Of a random twin. By default, `seed`.")
    pooling: Literal["mean", "max", "first", "last", "summary"] = key(
        "mean", "How subwords make a word, and words a span."
    )
    spacing: Literal["spaces", "treebank"] = key("spaces", "Between all words, or as written.")
    start_token: bool = key(True, "Put a causal model's start token first.")
    revision: str | None = key(None, "A branch, tag or commit on the hub.")
    step: int | None = key(None, "A checkpoint's training step, if its name gives none.", least=0)
    dtype: Literal["float32", "bfloat16", "float16"] = key("float32", "Of the model's weights.")
    device_map: str | None = key(None, "`auto` spreads a large model over the visible GPUs.")
    window: int | None = key(
        None, "The most tokens read at once. By default, the model's own context.", least=16
    )
    max_tokens: int = key(2048, "In one batch of extraction.", least=1)
    trust_remote_code: bool = key(False, "Run the Python code that comes with a model.")
    vocab: str | None = key(None, "An LSTM's vocabulary, if not `vocab.txt` beside it.")
    start: Literal["zero", "eos"] = key("zero", "An LSTM's state at the start of a sentence.")
    lowercase: bool = key(False, "Look static vectors up in lower case.")
    encoding: str = key("utf-8", "Of a file of static vectors.")
    adapter: str | None = key(None, "A PEFT adapter, by hub id or folder.")


@dataclass(frozen=True)
class ProbeConfig:
    kind: str = key("linear", "`linear`, `mlp`, `attention` over a text's tokens, or a plugin's.")
    solver: str = key(
        "adam",
        "`adam`, `adam_fixed` (no early stop), `exact` (linear), `means` (two classes) or `auto`.",
    )
    penalty: Literal["auto"] | float | list[float] = key(
        "auto", "The L2 penalty of `exact`, or several to choose from on dev.", least=1e-12
    )
    hidden: int | None = key(None, "An MLP's width: by default 256, or the task's own.", least=1)
    layers: int = key(1, "An MLP's hidden layers.", least=1, below=101)
    rank: int = key(64, "Of a structural probe.", least=1)
    bottleneck: int | None = key(None, "The rank of a low-rank classifier.", least=1)
    dropout: float = key(0.0, "On the input of each layer.", least=0, below=1)
    weight_decay: float = key(0.0, "Adam's L2 penalty.", least=0)


@dataclass(frozen=True)
class TrainerConfig:
    max_epochs: int = key(40, "Also sets the span of DIBS.", least=1)
    batch_size: int = key(24, "Sentences, rows, words or pairs in a step.", least=1)
    lr: float = key(0.001, "Halved after each epoch without a new best dev loss.", least=1e-12)
    patience: int = key(4, "Stop after this many such epochs in a row.", least=1)
    min_steps: int = key(50, "A small training set repeats up to this in an epoch.", least=1)
    dibs_every_step: bool = key(False, "Record the test loss after every step.")
    variational_epochs: int = key(200, "Of the fit behind the variational code.", least=1)
    sdl_threshold: float = key(0.5, "The loss, in bits, that `sdl` measures down to.", least=0)
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = key("auto", "A GPU, if there is one.")
    precision: Literal["auto", "float32", "bfloat16"] = key(
        "float32", "Of the probe's products. `auto` is bfloat16 on a GPU that has it."
    )
    bank_memory_gb: float = key(2.0, "For the weights and optimiser of one bank.", least=0)
    save_probe: bool = key(True, "Write `probe.safetensors`.")


@dataclass(frozen=True)
class SteerConfig:
    answers: dict[str, str] = key({}, "For each of two classes, the continuation that shows it.")
    strengths: list[float] = key([1.0], "Multiples of the distance between the class means.")


@dataclass(frozen=True)
class ClusterConfig:
    address: str | None = key(None, "Of a running Dask scheduler.")
    slurm: dict[str, Any] = key({}, "Arguments of dask-jobqueue's `SLURMCluster`.")


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = key(
        "auto", "`auto` follows `WANDB_MODE`, or is online only when you are logged in."
    )
    project: str | None = key(None, "By default, `WANDB_PROJECT` or `lightprobe`.")
    entity: str | None = key(None, "Your team.")
    group: str | None = key(None, "By default, the name of a study's output folder.")
    tags: list[str] = key([], "On every run.")


@dataclass(frozen=True)
class Config:
    """One cell of an experiment, with every default filled in."""

    task: str = key("upos", "What to predict.")
    protocol: Literal["sound", "paper"] = key(
        "sound", "`paper` follows the papers where they mislead."
    )
    data: DataConfig = field(default_factory=DataConfig)
    backbone: BackboneConfig = field(default_factory=BackboneConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    prompt: str = key("The number of characters in {word} is {answer}.", "For `length_prompt`.")
    scores: list[str] = key(
        ["dibs", "online", "curve"],
        "Also `variational`, `sdl`, `conditional`, `neurons`, `epochs`.",
    )
    controls: list[str] = key([], "`word_type`, `shuffle`, `random`, `random_above_embeddings`.")
    interventions: list[str] = key([], "`erase`, `steer`: whether the model uses the label.")
    steer: SteerConfig = field(default_factory=SteerConfig)
    headline: str | None = key(
        None, "The metric that leads. `auto` is `auroc` for two classes, and `r2` for quantities."
    )
    text_only: bool = key(False, "Fit a baseline to the words and characters of a table's texts.")
    grid: dict[str, Any] = key({}, "Keys with lists of values. Each combination is a cell.")
    workers: int | Literal["auto"] = key(
        1, "Processes or SLURM jobs. `auto` is one per GPU.", least=1
    )
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    shard: str | None = key(None, "`i/n` runs part i of n, counted from 0.")
    plugins: list[str] = key([], "Modules or `.py` files that register pieces of your own.")
    seed: int = seed_key(0, "Of the probe's first weights, batches, portions and controls.")
    output: str | None = key(None, "A folder. By default, `runs/` and the config's name.")
    rerun_older: bool = key(True, "Run again the stored cells that are from an older method.")
    wandb: WandbConfig = field(default_factory=WandbConfig)


SECTIONS: dict[str, Any] = {f.name: f.type for f in fields(Config) if is_dataclass(f.type)}
FIELDS = {
    name: inner
    for outer in fields(Config)
    for name, inner in (
        [(f"{outer.name}.{own.name}", own) for own in fields(SECTIONS[outer.name])]
        if outer.name in SECTIONS
        else [(outer.name, outer)]
    )
}


def flatten(config: Config) -> dict[str, Any]:
    """By dotted key."""
    return dict(zip(FIELDS, attrgetter(*FIELDS)(config), strict=True))


def assemble(flat: dict[str, Any]) -> Config:
    """The inverse of `flatten`. A missing key takes the schema's default."""
    nested: dict[str, dict[str, Any]] = {section: {} for section in ("", *SECTIONS)}
    for name, value in flat.items():
        section, _, own = name.rpartition(".")
        nested[section][own] = value
    return Config(**nested[""], **{name: kind(**nested[name]) for name, kind in SECTIONS.items()})


DEFAULTS = flatten(Config())
PAPER_PROTOCOL = {
    "data.standardise": False,
    "data.group_folds": False,
    "data.cross_validate": False,
    "data.folds": 10,
    "backbone.start_token": False,
    "trainer.min_steps": 1,
}
STUDY_KEYS = frozenset(
    name
    for name in FIELDS
    if name.split(".")[0]
    in ("grid", "workers", "cluster", "shard", "plugins", "output", "rerun_older", "wandb")
)
"""These hold for a whole study, so a grid cannot vary them."""
NEUTRAL_KEYS = STUDY_KEYS | {
    "data.require_positive_class",
    "backbone.device_map",
    "backbone.max_tokens",
    "trainer.accelerator",
    "trainer.bank_memory_gb",
}
"""These say where and how a cell runs. Changing one does not make it another experiment."""
