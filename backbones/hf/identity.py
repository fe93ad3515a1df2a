"""Knowing a model by its weights, whatever its name, its folder, its head and its dtype.

The weights are sampled, so that the cost hardly grows with the model: all of a small tensor, and an
entry of every row and every column of a large one. Training moves whole rows or columns, so even
one small step shows. An edit of a few lone entries in a large matrix may not.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from backbones.hf.architectures import Architecture
from backbones.hf.states import StateReader
from backbones.hf.token_reader import HuggingFaceTokenReader
from lightprobe_core.storage import value_digest

Weights = dict[str, Any]
"""As JSON. `dtype` is the coarsest that the model was held in, and `digests` has one of the sample
for each dtype that it can be rounded to. A half-precision model also keeps a few `values`."""

HALVES = ("bfloat16", "float16")
WHOLE_UP_TO = 2**14
"""A tensor of this many numbers is not sampled."""
VALUES = 2048
TRIAL_TOKENS = 16
TRIAL_TEXT = "The naïve Café's 1,024 cats\n  didn't purr."


def identity_differences(stored: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    """Those of `weights`, `tokenizer`, `chat_template` and `trial` in which two models differ."""
    changed = [key for key in ("tokenizer", "chat_template") if stored.get(key) != found.get(key)]
    weights = stored["weights"], found["weights"]
    if not same_weights(*weights):
        return ["weights", *changed]
    if weights[0] != weights[1]:  # Another dtype can move the states as far as a hook would.
        return changed
    trials = stored.get("trial", ()), found.get("trial", ())
    return changed if same_trial(*trials, weights[0]["dtype"] == "float32") else [*changed, "trial"]


def same_weights(stored: Weights, found: Weights) -> bool:
    """Whether loading one set of weights, in these two dtypes, could have given both."""
    if found["digests"]["float32"] in stored["digests"].values():
        return True
    if stored["dtype"] not in HALVES:
        return found["dtype"] in HALVES and _round_alike(stored, found, found["dtype"])
    if _round_alike(stored, found, stored["dtype"]):
        return True
    if found["dtype"] not in HALVES or found["dtype"] == stored["dtype"]:
        return False
    # Of float32 weights, neither half is a rounding of the other, so they can only be close.
    first, second = torch.tensor(stored["values"]), torch.tensor(found["values"])
    rounding = sum(torch.finfo(getattr(torch, half)).eps for half in HALVES) / 2
    is_close = first.shape == second.shape and first.allclose(second, 1.01 * rounding, 2**-24)
    return stored["shapes"] == found["shapes"] and is_close


def _round_alike(stored: Weights, found: Weights, dtype: str) -> bool:
    return stored["digests"][dtype] == found["digests"][dtype]


def describe_weights(encoder: nn.Module) -> Weights:
    """Of the part of a model that reads text, so that it is the same under any head."""
    return describe_tensors(_parameters(encoder))


@torch.no_grad()
def describe_tensors(tensors: Iterable[Tensor]) -> Weights:
    """Their names play no part, since transformers renames weights between its releases."""
    samples, shapes, dtypes = [], [], set()
    for tensor in tensors:
        samples.append(_sample(tensor).float().cpu())
        shapes.append(list(tensor.shape))
        dtypes.add(str(tensor.dtype).removeprefix("torch."))
    sample, shape_digest = torch.cat(samples), value_digest(shapes)
    dtype = next((half for half in HALVES if half in dtypes), "float32")
    digests = {}
    for name in ("float32", *HALVES):
        rounded = sample.to(getattr(torch, name)).float().numpy().tobytes()
        digests[name] = hashlib.sha256(shape_digest.encode() + rounded).hexdigest()
    values = sample[:: len(sample) // VALUES + 1].tolist() if dtype in HALVES else []
    return {"dtype": dtype, "shapes": shape_digest, "digests": digests, "values": values}


def _sample(tensor: Tensor) -> Tensor:
    """[n]: all of a small tensor, or else a diagonal that wraps around until it has met all rows
    and columns."""
    if type(tensor.data) is not Tensor:  # As in some quantised models. It cannot be indexed.
        return torch.zeros(1)
    if tensor.ndim < 2 or tensor.numel() <= WHOLE_UP_TO:
        return tensor.flatten()
    rows, columns = tensor.shape[:-1].numel(), tensor.shape[-1]
    steps = torch.arange(max(rows, columns), device=tensor.device)
    return tensor.flatten(0, -2)[steps % rows, steps % columns]


def _parameters(encoder: nn.Module) -> Iterator[Tensor]:
    """Tied weights come under each name, since they may be loaded tied or not.

    A pooler is left out: it is not read, and a model with a head may have none.
    """
    for name, weight in sorted(encoder.named_parameters(remove_duplicate=False)):
        if "pooler" not in name:
            with _fetched(encoder, name) if weight.is_meta else nullcontext():
                yield encoder.get_parameter(name)


def _fetched(encoder: nn.Module, name: str) -> Any:
    """A block in which an offloaded weight is in memory."""
    from accelerate.utils import align_module_device  # Slow to import, and rarely needed.

    return align_module_device(encoder.get_submodule(name.rpartition(".")[0]))


def describe_tokenizer(reader: HuggingFaceTokenReader) -> dict[str, Any]:
    """Tokens that a user adds, such as one for padding, make no difference."""
    tokenizer = reader.tokenizer
    vocabulary = tokenizer.convert_ids_to_tokens(list(range(tokenizer.vocab_size)))
    ids = reader.plain.ids([TRIAL_TEXT])
    return {
        "tokenizer": value_digest([vocabulary, ids, reader.frame.prefix, reader.frame.suffix]),
        "chat_template": value_digest(reader.template.pinned.source),
        "template": asdict(reader.template.pinned),
    }


def run_trial(encoder: Any, architecture: Architecture) -> list[float]:
    """For each layer, two moments of its states on some fixed tokens.

    They tell what the weights do not: another config, a hook, or an adapter that is switched off.
    """
    ids = torch.arange(1, TRIAL_TOKENS + 1, device=encoder.device)[None]
    layers = range(len(architecture.widths))
    states = StateReader(encoder, architecture)(ids, torch.ones_like(ids), layers)
    exact = [state.double() for state in states.values()]
    return [float(part.mean().nan_to_num()) for state in exact for part in (state, state.abs())]


def same_trial(stored: Iterable[float], found: Iterable[float], is_float32: bool) -> bool:
    # In bfloat16, another attention kernel alone moves one of SmolLM2's moments by 7%.
    rounding = 1e-3 if is_float32 else 0.2
    pairs = zip(stored, found, strict=False)
    return all(math.isclose(a, b, rel_tol=rounding, abs_tol=rounding) for a, b in pairs)
