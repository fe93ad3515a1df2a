"""Which models an earlier reading got wrong, found without loading any weights."""

import json
from contextlib import suppress
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import try_to_load_from_cache

from backbones.base import READING, Init
from backbones.hf.architectures import Architecture
from backbones.hf.checkpoint import Checkpoint, open_checkpoint
from backbones.hf.repository import MODEL_CONFIG
from backbones.hf.tokenizing import Frame
from lightprobe.core.errors import UserError
from lightprobe.core.storage import atomic_write, cache_folder, value_digest

CORRECTIONS = {
    "causal": "the model is read as a causal one",
    "bidirectional": "the model is read in both directions, with its closing token",
    "layers": "layer 0 is the embeddings",
    "opening": "a text opens with the tokens that its tokenizer puts first",
    "adapter": "the adapter always applies, where it used to only if peft was installed",
    "code": "a twin is built by the code of the revision that was asked for",
}


def corrections_for(
    checkpoint: Checkpoint, traits: list[str], init: Init, start_token: bool
) -> list[str]:
    """What today's reading of this model does differently from reading 1."""
    found = set(traits)
    if not start_token:
        found.discard("opening")
    if checkpoint.holds_its_adapter:
        found.add("adapter")
    is_pinned = checkpoint.requested_revision not in (None, "main")
    if not (checkpoint.trust_remote_code and is_pinned and init != "pretrained"):
        found.discard("code")
    return [clause for name, clause in CORRECTIONS.items() if name in found]


@cache
def was_misread(name: str, revision: str, start_token: bool) -> bool:
    """For a stored result of reading 1. False if that version of the model is not at hand."""
    with suppress(UserError, ValueError):
        is_folder = Path(name).expanduser().is_dir()
        if is_folder or isinstance(try_to_load_from_cache(name, MODEL_CONFIG, None, revision), str):
            found = open_checkpoint(name, None if is_folder else revision, False, None)
            if found.revision == revision:
                traits = remembered_traits(found)
                return bool(corrections_for(found, traits, "pretrained", start_token))
    return False


def remembered_traits(checkpoint: Checkpoint) -> list[str]:
    """Kept on disk, because a cache hit should not wait seconds for a tokenizer and imports."""
    adapter = checkpoint.adapter and checkpoint.adapter.revision
    versions = [READING, transformers.__version__]
    identity = [checkpoint.revision, adapter, checkpoint.trust_remote_code, versions]
    note = cache_folder() / "readings" / value_digest(identity)
    with suppress(OSError, ValueError):
        return json.loads(note.read_text())
    traits = traits_of(checkpoint)
    with suppress(OSError), atomic_write(note) as partial:  # The cache may be read-only.
        partial.write_text(json.dumps(traits))
    return traits


def traits_of(checkpoint: Checkpoint) -> list[str]:
    """The keys of `CORRECTIONS` that may apply to this model, and whether it is `unknown`."""
    now, then = Architecture(checkpoint.config), Architecture(checkpoint.config, reading=1)
    changed = now.objective != then.objective
    traits = {
        "causal": changed and now.objective == "causal",
        "bidirectional": changed and now.objective != "causal",
        "layers": now.quirks.may_omit_embeddings and _lists_its_own_states(checkpoint),
        "opening": not changed and now.objective == "causal" and _opens_otherwise(checkpoint, then),
        "code": bool(getattr(checkpoint.config, "auto_map", None)),
        "unknown": now.objective == "unknown",
    }
    return [name for name, holds in traits.items() if holds]


def _lists_its_own_states(checkpoint: Checkpoint) -> bool:
    """Where transformers collects the states for a model, they begin with the embeddings."""
    model_class: Any = transformers.MODEL_MAPPING.get(type(checkpoint.config), None)
    return not model_class or "output_hidden_states" in signature(model_class.forward).parameters


def _opens_otherwise(checkpoint: Checkpoint, then: Architecture) -> bool:
    tokenizer = checkpoint.tokenizer
    usual = Frame.usual(tokenizer).prefix
    try:
        return bool(usual) and usual != then.opening(tokenizer, usual)
    except UserError:  # It found no start token, and so left no vectors behind.
        return False
