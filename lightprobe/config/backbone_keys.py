"""The keys of the section `backbone`, grouped by the kinds of backbone that read them."""

from dataclasses import dataclass
from typing import Literal

from lightprobe.config.keys import key, read_by, seed_key


@dataclass(frozen=True)
class ModelKeys:
    """A backbone's class takes these, and the others of its dataclass, as arguments."""

    name: str | None = key(None, "A hub id, folder or file. Required.", holds="model", role="apart")
    init: Literal["pretrained", "random", "random_above_embeddings"] = key(
        "pretrained", "The model's own weights, or a random twin's.", affects="member", role="apart"
    )
    init_seed: int | None = seed_key(
        None, "Of a random twin. By default, `seed`.", affects="member", role="apart"
    )


@read_by("backbone.kind")
class BatchedModelKeys(ModelKeys):
    max_tokens: int | Literal["auto"] = key(
        "auto",
        "In one batch. `auto` is 2,048, or what suits a GPU's free memory.",
        least=1,
        affects="execution",
        needs="text",
    )


@read_by("backbone.kind")
class HuggingFaceKeys(BatchedModelKeys):
    revision: str | None = key(
        None, "A branch, tag or commit on the hub.", holds="name", role="apart"
    )
    adapter: str | None = key(None, "A PEFT adapter, by hub id or folder.", holds="model")
    chat_template: str | None = key(
        None, "A model or a file whose chat template to use.", holds="model", needs="text"
    )
    site: str = key(
        "residual",
        "In a layer's block: `attention`, `mlp`, `head`, or a module's path.",
        affects="fit",
        needs="layer",
        holds="name",
    )
    head: int | None = key(
        None,
        "With `site: head`: one, from 0. A grid may say `all`.",
        least=0,
        affects="member",
        needs="layer",
    )
    pooling: Literal["mean", "max", "first", "last", "summary"] = key(
        "mean", "How subwords make a word, and words a span.", needs="text"
    )
    start_token: bool = key(
        True, "Put a causal model's start token first.", needs="text", paper=False
    )
    window: int | None = key(
        None,
        "The most tokens read at once. By default, the model's own context.",
        least=16,
        needs="text",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = key(
        "auto",
        "Of the model's weights. `auto` is the checkpoint's on a GPU, and float32 on a CPU.",
        affects="fit",
        needs="text",
    )
    device_map: str | None = key(
        None,
        "`auto` spreads a large model over the visible GPUs.",
        affects="execution",
        needs="text",
        holds="name",
    )
    trust_remote_code: bool = key(False, "Run the Python code that comes with a model.")


@read_by("backbone.kind")
class LstmKeys(BatchedModelKeys):
    vocab: str | None = key(
        None, "An LSTM's vocabulary, if not `vocab.txt` beside it.", holds="path"
    )
    start: Literal["zero", "eos"] = key(
        "zero", "An LSTM's state at the start of a sentence.", affects="fit", needs="text"
    )


@read_by("backbone.kind")
class StaticKeys(ModelKeys):
    lowercase: bool = key(False, "Look static vectors up in lower case.")
    encoding: str = key("utf-8", "Of a file of static vectors.", holds="name")


@read_by("task")
class SpacingKeys:
    spacing: Literal["spaces", "treebank"] = key("spaces", "Between all words, or as written.")


@dataclass(frozen=True)
class BackboneConfig(SpacingKeys, StaticKeys, LstmKeys, HuggingFaceKeys):
    kind: str = key("hf", "`hf`, `lstm`, `static`, or a plugin's.", holds="name", role="apart")
    layer: int | Literal["mix"] = key(
        -1,
        "0 is the embeddings, -1 the top, and `mix` a learned mix. A grid may say `all`.",
        affects="member",
        needs="layer",
        role="apart",
    )
    step: int | None = key(
        None,
        "A checkpoint's training step, if its name gives none.",
        least=0,
        affects="fit",
        role="apart",
    )
