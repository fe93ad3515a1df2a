"""What `probe.watch` adds to `generate`, and whether a step of it costs more in a long text.

All times are CPU times on one thread. Two whole replies differ by more than a watch costs, so a
plain reply and a watched one are written side by side, a token of each in turn, and whatever slows
the machine slows both. With `--control` neither is watched, which shows what is left of the noise.
"""

import argparse
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import mean, median, stdev
from typing import Any

import pandas as pd
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightprobe
from backbones.hf.in_memory import copy_sharing_weights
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


def side_by_side(replies: Sequence[Callable[[Any], None]]) -> list[float]:
    """The time of each. It is given a stopping criterion, which lets the next one write a token."""
    may_go = [threading.Semaphore(index == 0) for index in range(len(replies))]

    def run(index: int) -> float:
        mine, following = may_go[index], may_go[(index + 1) % len(replies)]

        def take_turns(*_: Any, **__: Any) -> bool:
            following.release()
            mine.acquire()
            return False

        torch.set_num_threads(1)
        mine.acquire()
        started = time.thread_time()
        try:
            replies[index](take_turns)
            return time.thread_time() - started
        finally:
            following.release(2**20)

    with ThreadPoolExecutor(len(replies)) as pool:
        return list(pool.map(run, range(len(replies))))


def overhead(probe: SavedProbe, model: Any, inputs: Any, options: argparse.Namespace) -> float:
    """The upper end of its interval. Opening and closing the `with` block are counted."""
    settings = {"min_new_tokens": options.tokens, "max_new_tokens": options.tokens}
    settings |= {"do_sample": False, **inputs}
    unhooked = copy_sharing_weights(model)

    def plain(take_turns: Any) -> None:
        unhooked.generate(**settings, stopping_criteria=[take_turns])

    def watched(take_turns: Any) -> None:
        with probe.watch(model) as watch:
            model.generate(**settings, stopping_criteria=[watch.stop, take_turns])

    added = []
    for turn in range(options.turns):
        order = -1 if turn % 2 else 1
        sides = [plain, plain if options.control else watched]
        without, with_watch = side_by_side(sides[::order])[::order]
        added.append(with_watch / without - 1)
    margin = stats.t.ppf(0.975, len(added) - 1) * stdev(added) / math.sqrt(len(added))
    print(f"{without / options.tokens * 1e3:.0f} ms  a step of a plain reply")
    print(f"{mean(added):+.1%} ± {margin:.1%}  added by a watch (95%, {options.turns} turns)")
    return mean(added) + margin


def growth(probe: SavedProbe, model: Any, tokenizer: Any, prompt: torch.Tensor) -> float:
    """The watch's own work for one token. The model's step grows with its cache, so the watches
    are handed random states for a real text's tokens."""
    text = tokenizer(WORDS * 150, return_tensors="pt")["input_ids"]

    def read(watch: Any, ids: torch.Tensor, continues: bool = True) -> float:
        states = torch.randn(*ids.shape, len(probe.mean))
        step, started = Step(ids.numpy(), ids.numpy() >= 0, states, continues), time.thread_time()
        watch.read(step)
        return time.thread_time() - started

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
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--control", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # Both replies then have the same core, and its noise.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        probe = train(f"{folder}/run", model, tokenizer)
    inputs = tokenizer.apply_chat_template(
        [PROMPT] * options.batch, add_generation_prompt=True, return_tensors="pt"
    )
    started = time.process_time()
    with probe.watch(model):
        print(f"{time.process_time() - started:.2f} s  to check the model, once")
    model.generate(**inputs, max_new_tokens=2)  # The first call is slow.
    added = overhead(probe, model, inputs, options)
    grown = growth(probe, model, tokenizer, inputs["input_ids"][:1])
    if added > MOST_OVERHEAD or grown > MOST_GROWTH:
        raise SystemExit(f"Not shown to be under {MOST_OVERHEAD:.0%} and {MOST_GROWTH}x.")
