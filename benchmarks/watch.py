"""What `probe.watch` adds to `generate`, and whether a step of it costs more in a long text.

All times are CPU times on one thread. Two whole replies differ by more than a watch costs, so the
watch's share is also timed directly: inside its hooks, its `stop`, and the opening of its block.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import mean, median
from typing import Any

import pandas as pd
import torch
from timing import speed_up
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightprobe
from backbones.hf.live_reading import Step
from lightprobe.inference.saved_probe import SavedProbe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
PLACES = ("house", "boat", "road", "tower", "beach", "town", "hill", "cave", "room", "car")
WORDS = "The keeper climbed the stairs at dusk, and didn't come down until 6:30. "
MOST_OVERHEAD, MOST_GROWTH = 0.03, 1.25


def train(folder: str, model: Any, tokenizer: Any) -> SavedProbe:
    """A monitor of the assistant's tokens, which are the dearest to find. It flags nothing."""
    replies = {0: "The {} is fine.", 1: "Leave the {} now!"}
    rows = [
        {"text": [*PROMPT, {"role": "assistant", "content": reply.format(noun)}], "label": label}
        for noun in PLACES
        for label, reply in replies.items()
    ]
    keys = {"backbone.layer": 12, "data.tokens": "assistant", "probe.kind": "rolling"}
    keys |= {"data.cross_validate": False, "text_only": False, "controls": [], "output": folder}
    keys |= {"wandb.mode": "disabled", "trainer.max_epochs": 2}
    given = {"table": pd.DataFrame(rows), "model": model, "tokenizer": tokenizer}
    probe = lightprobe.run("monitor", keys, **given).probe
    probe.record = replace(probe.record, threshold=math.inf)
    return probe


class Clock:
    seconds = 0.0

    def timed(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            started = time.process_time()
            answer = work(*args, **kwargs)
            self.seconds += time.process_time() - started
            return answer

        return run


@contextmanager
def timed_watch(probe: SavedProbe, model: Any, clock: Clock) -> Iterator[Any]:
    """Gives `watch.stop`. The model has no hooks but the watch's."""
    with ExitStack() as block:
        watch = clock.timed(block.enter_context)(probe.watch(model))
        for module in model.modules():
            for hooks in (module._forward_pre_hooks, module._forward_hooks):  # noqa: SLF001
                hooks.update({key: clock.timed(hook) for key, hook in hooks.items()})
        yield clock.timed(watch.stop)
        clock.timed(block.close)()


def overhead(probe: SavedProbe, model: Any, inputs: Any, tokens: int, turns: int) -> float:
    def reply(criteria: list[Any]) -> None:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(**inputs, **lengths, do_sample=False, stopping_criteria=criteria)

    def watched(inside: Clock) -> None:
        with timed_watch(probe, model, inside) as stop:
            reply([stop])

    ratios, shares = [], []
    for turn in range(turns):
        plain, whole, inside = Clock(), Clock(), Clock()
        sides = [partial(plain.timed(reply), []), partial(whole.timed(watched), inside)]
        for side in sides[:: -1 if turn % 2 else 1]:
            side()
        ratios.append(whole.seconds / plain.seconds)
        shares.append(inside.seconds / (whole.seconds - inside.seconds))
    print(f"{median(shares):6.1%}  added to {tokens} new tokens, timed inside the watch")
    print(f"{speed_up(ratios, 3)}  a watched reply over a plain one, in {turns} turns")
    return median(shares)


def growth(probe: SavedProbe, model: Any, tokenizer: Any, prompt: torch.Tensor) -> float:
    """The watch's own work for one token. The model's step grows with its cache, so the watches
    are handed random states for a real text's tokens."""
    text = tokenizer(WORDS * 150, return_tensors="pt")["input_ids"]

    def read(watch: Any, ids: torch.Tensor, continues: bool = True) -> float:
        step = Step(ids, ids >= 0, torch.randn(*ids.shape, len(probe.mean)), continues)
        (clock := Clock()).timed(watch.read)(step)
        return clock.seconds

    taken: dict[int, list[float]] = {20: [], 2000: []}
    for _ in range(7):
        for at, seconds in taken.items():
            with probe.watch(model) as watch:
                read(watch, torch.cat([prompt, text[:, : at - 16]], 1), continues=False)
                steps = text[:, at - 16 : at + 16].split(1, 1)
                seconds.append(mean(read(watch, ids) for ids in steps))
    early, late = map(median, taken.values())
    print(f"{early * 1e3:.2f} ms  a step at token 20 of a reply")
    print(f"{late * 1e3:.2f} ms  at token 2,000: {late / early:.2f}x")
    return late / early


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=64, help="of each reply")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        probe = train(f"{folder}/run", model, tokenizer)
    inputs = tokenizer.apply_chat_template(
        [PROMPT] * options.batch, add_generation_prompt=True, return_tensors="pt"
    )
    with timed_watch(probe, model, first := Clock()):
        pass
    print(f"{first.seconds:.2f} s  to check the model, once")
    added = overhead(probe, model, inputs, options.tokens, options.turns)
    grown = growth(probe, model, tokenizer, inputs["input_ids"][:1])
    if added > MOST_OVERHEAD or grown > MOST_GROWTH:
        raise SystemExit(f"Over the limit of {MOST_OVERHEAD:.0%}, or of {MOST_GROWTH}x.")
