"""Sites: the places within a block that a probe can read, such as attention, a head or the MLP.

At layer n, a site lies in the block whose output is layer n. Modules are found in a model that has
shapes and no weights, so that a study is planned, and a full cache is read, without loading any.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backbones.errors import cause_of
from backbones.hf.architectures import (
    ATTENTION_OUTPUTS,
    MLP_OUTPUTS,
    NORMS_AFTER_ATTENTION,
    Architecture,
    is_transposed,
)
from backbones.hf.hooks import HookPoint, state_in
from lightprobe_core.errors import UserError

TRIAL_SHAPE = (2, 11)
"""No model has 11 heads, which could be taken for tokens."""
RESIDUAL = "residual"
LACKS = {
    "attention": "no attention with an output projection that lightprobe knows",
    "head": "no attention with an output projection that lightprobe knows",
    "mlp": "no MLP with one last matrix that lightprobe knows. A mixture of experts has none",
}


class SiteModule(NamedTuple):
    """The module whose input or output is a site, at one layer."""

    path: str
    """In the part of the model that encodes text."""
    is_input: bool
    width: int


@dataclass(frozen=True)
class Site:
    name: str
    modules: dict[int, SiteModule]
    """For the layers that have the site."""
    top: int
    """The model's highest layer."""
    heads: int = 0
    """How many equal parts a module's vectors have, at the site `head`."""
    head: int | None = None
    """The one part that is read, if not all."""

    @property
    def widths(self) -> list[int]:
        """By layer. 0 where there is no such site."""
        parts = 1 if self.head is None else self.heads
        widths = {layer: module.width // parts for layer, module in self.modules.items()}
        return [widths.get(layer, 0) for layer in range(self.top + 1)]

    def columns(self, layer: int) -> slice:
        width, part = self.widths[layer], self.head or 0
        return slice(part * width, (part + 1) * width)

    def point(self, model: Any, layer: int) -> HookPoint:
        """Where to edit it in `model`, which may have its language-model head."""
        module = Architecture(model.config).encoder(model).get_submodule(self.modules[layer].path)
        path = next(name for name, other in model.named_modules() if other is module)
        return HookPoint(path, self.modules[layer].is_input, columns=self.columns(layer))

    def resolve_layer(self, layer: int) -> int:
        """One below 0 counts from the top among the layers that have the site."""
        layers = sorted(self.modules)
        if layer in layers or -len(layers) <= layer < 0:
            return layer if layer >= 0 else layers[layer]
        is_run = len(layers) > 2 and layers[-1] - layers[0] + 1 == len(layers)
        which = f"{layers[0]} to {layers[-1]}" if is_run else ", ".join(map(str, layers))
        raise UserError(
            f"backbone.layer: layer {layer} has no site {self.name}. These have: {which}."
        )


def find_site(model: Any, architecture: Architecture, name: str) -> Site:
    """`name` is `attention`, `mlp`, `head`, or a module's path.

    `model` is on the meta device, and is used up.
    """
    encoder, model_type = architecture.encoder(model), architecture.config.model_type
    blocks, top = _blocks(encoder, architecture), len(architecture.widths) - 1
    if name not in LACKS:
        path = name.removeprefix(f"{model.base_model_prefix}.")
        path = path.removeprefix("encoder.") if architecture.objective == "seq2seq" else path
        architecture.prepare(encoder)
        return Site(name, _by_path(encoder, blocks, path, architecture.quirks.tokens_first), top)
    found = {n: _in_block(encoder, block, name) for n, block in enumerate(blocks, start=1)}
    if not (modules := {layer: module for layer, module in found.items() if module}):
        raise UserError(
            f"backbone.site={name}: {model_type} models have {LACKS[name]}. Name a module by its "
            f"path instead, such as {', '.join(_children(encoder, blocks[0]))}."
        )
    if name != "head":
        return Site(name, modules, top)
    heads = architecture.text_config.num_attention_heads
    if type(heads) is not int or any(module.width % heads for module in modules.values()):
        raise UserError(f"backbone.site=head: the heads of {model_type} models are not all alike.")
    return Site(name, modules, top, heads)


def site_of(model: Any, name: str, head: int | None) -> Site | None:
    """In a model that the user holds. None for the residual stream."""
    if name == RESIDUAL:
        return None
    config = copy.deepcopy(model.config)
    with torch.device("meta"):
        weightless = type(model)(config)
    return replace(find_site(weightless, Architecture(config), name), head=head)


def by_token(state: object, shape: Sequence[int], tokens_first: bool) -> Tensor | None:
    """As [batch, tokens, dim], if it holds a vector for each of the ids of this `shape`."""
    state = state_in(state)
    if not (isinstance(state, Tensor) and state.is_floating_point() and state.ndim > 1):
        return None
    batch, tokens = shape
    if state.ndim == 2:  # OPT's MLP takes its tokens in one row.
        return state.unflatten(0, (batch, tokens)) if len(state) == batch * tokens else None
    state = state.transpose(0, 1) if tokens_first else state
    state = state[:, :tokens] if state.ndim == 3 else state  # Some models pad their input further.
    return state.flatten(2) if state.shape[:2] == (batch, tokens) else None


def _blocks(encoder: Any, architecture: Architecture) -> list[str]:
    """Their paths. A tower for pictures may have as many, but does not hold the token table."""
    stacks = architecture.stacks(encoder)
    if not stacks or architecture.quirks.states:
        raise UserError(
            f"backbone.site: {architecture.config.model_type} models have no block of their own "
            "for each layer, so only their residual stream can be read."
        )
    table = encoder.get_input_embeddings()
    tokens = next((name for name, module in encoder.named_modules() if module is table), "")
    return max(stacks, key=lambda paths: tokens.startswith(".".join(paths[0].split(".")[:-2])))


def _in_block(encoder: nn.Module, block: str, site: str) -> SiteModule | None:
    modules = dict(encoder.get_submodule(block).named_modules())
    known = MLP_OUTPUTS if site == "mlp" else ATTENTION_OUTPUTS
    if (path := next((path for path in known if path in modules), None)) is None:
        return None
    shape = modules[path].get_parameter("weight").shape
    inputs, outputs = shape if is_transposed(modules[path]) else shape[::-1]
    if site != "attention":
        return SiteModule(f"{block}.{path}", True, inputs)
    norms = (norm for norm, sign in NORMS_AFTER_ATTENTION.items() if {norm, sign} <= modules.keys())
    return SiteModule(f"{block}.{next(norms, path)}", False, outputs)


def _by_path(
    encoder: nn.Module, blocks: list[str], path: str, tokens_first: bool
) -> dict[int, SiteModule]:
    """The path is one within each block, or else a whole one, where `*` stands for any number."""
    names = [name for name, _ in encoder.named_modules() if name]
    whole = re.compile(re.escape(path).replace(r"\*", r"\d+"))
    found = [f"{block}.{path}" for block in blocks if f"{block}.{path}" in names]
    found = found or [name for name in names if whole.fullmatch(name)]
    if not found:
        inner = [name.removeprefix(f"{blocks[0]}.") for name in names]
        close = get_close_matches(path, [RESIDUAL, *LACKS, *inner], 4)
        raise UserError(
            f"backbone.site must be residual, attention, mlp, head or a module's path, and the "
            f"model has no {path!r}. Perhaps: {', '.join(close or _children(encoder, blocks[0]))}."
        )
    calls, modules = _outputs_without_weights(encoder, [blocks[0], *found]), dict[int, SiteModule]()
    for name in found:
        states = [by_token(output, TRIAL_SHAPE, tokens_first) for output in calls.get(name, [])]
        if len(states) != 1 or states[0] is None:
            fault = f"runs {len(states)} times" if len(states) != 1 else "gives no vector per token"
            raise UserError(f"backbone.site: the module {name} {fault} in a pass of the model.")
        inside = (n for n, block in enumerate(blocks, 1) if f"{name}.".startswith(f"{block}."))
        is_above = [*calls].index(name) > [*calls].index(blocks[0])
        if (layer := next(inside, len(blocks) if is_above else 0)) in modules:
            raise UserError(f"backbone.site: {path} names several modules of layer {layer}.")
        modules[layer] = SiteModule(name, False, states[0].shape[-1])
    return modules


def _children(encoder: nn.Module, block: str) -> list[str]:
    """As whole paths, which the names of sites cannot be taken for."""
    stack = block.rpartition(".")[0]
    return [f"{stack}.*.{name}" for name, _ in encoder.get_submodule(block).named_children()]


@torch.no_grad()
def _outputs_without_weights(model: nn.Module, paths: Sequence[str]) -> dict[str, list[object]]:
    """What these modules give on each call, in the order in which they first return.

    `model` is on the meta device, where it could not run code that looks at values. It is used up.
    """
    for module in model.eval().modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(module, name, nn.Parameter(_zeros_like(weight), requires_grad=False))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, _zeros_like(buffer))
    calls: dict[str, list[object]] = {}

    def record(path: str, _: nn.Module, args: object, output: object) -> None:
        calls.setdefault(path, []).append(output)

    for path in dict.fromkeys(paths):
        model.get_submodule(path).register_forward_hook(partial(record, path))
    ids = torch.ones(TRIAL_SHAPE, dtype=torch.long)
    try:
        with _SkipProducts():
            model(input_ids=ids, attention_mask=ids)
    except Exception as error:  # A model may need its weights in any way.
        raise UserError(
            f"backbone.site: a trial of this model's modules failed: {cause_of(error)}"
        ) from error
    return calls


def _zeros_like(tensor: Tensor) -> Tensor:
    """It takes the memory of one number."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.zeros((), dtype=dtype).expand(tensor.shape)


class _SkipProducts(TorchFunctionMode):
    """A product would spell its weights out in memory."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is nn.functional.linear and len(args) > 1:
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if function is torch.addmm and len(args) == 3:
            return args[1].new_zeros(len(args[1]), args[2].shape[1])
        if function is getattr(torch, "_grouped_mm", None):  # The experts of a mixture.
            return args[0].new_zeros(len(args[0]), args[1].shape[-1])
        return function(*args, **kwargs or {})
