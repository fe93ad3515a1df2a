"""The oracle for edits, as anyone would write it: one hook, one text, the whole model."""

import math
from contextlib import contextmanager

import torch
import transformers
from tiny_models import BLOCKS


def load(folder, head="AutoModelForCausalLM"):
    model = getattr(transformers, head).from_pretrained(folder).eval()
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@contextmanager
def hooked(model, layer, change):
    """`change` maps the states [batch, tokens, dim] that enter a block, or at the top the head."""
    if layer < BLOCKS:
        lists = (part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
        module = next(blocks for blocks in lists if len(blocks) == BLOCKS)[layer]
    else:
        module = next(
            child for name, child in model.named_children() if name != model.base_model_prefix
        )
    with module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:])):
        yield


@torch.no_grad()
def log2_p(model, ids, layer=0, change=None, places=(), **inputs):
    """[tokens, vocabulary], with `change` applied to the states at `places`."""

    def at_places(states):
        states = states.clone()
        if change:
            states[0, places] = change(states[0, places])
        return states

    with hooked(model, layer, at_places):
        logits = model(input_ids=torch.tensor([ids]), **inputs).logits[0]
    return logits.double().log_softmax(-1).numpy() / math.log(2)
