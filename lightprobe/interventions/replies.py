"""What steering does to a model's words: its replies to `steer.prompts`, and each edit's cost."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from backbones.base import Backbone
from backbones.generator import MAX_NEW_TOKENS, Generator, Reply, Shift
from datamodules.formats.sheets import MissingColumns
from datamodules.formats.table_files import located, read_text_lines
from datamodules.tables.columns import Columns
from datamodules.tables.composing import Prompt
from datamodules.tables.row_reader import RowReader, read_unlabelled
from datamodules.tables.rows import Row
from lightprobe.config.schema import Config
from lightprobe.inference.prompts import generator_of, prompt_ids
from lightprobe.inference.saved_probe import SavedProbe
from lightprobe.store.result import Effect, SteeredReply
from lightprobe_core.errors import UserError
from lightprobe_core.progress import progress_bars

PROMPT_COLUMNS = ("prompt", "text", "messages")
PROMPTS_AT_ONCE = 64
"""The first token's distribution is held for each, which is as wide as the vocabulary."""


def read_prompts(
    config: Config, backbone: Backbone, reads_chats: bool
) -> tuple[list[str], list[list[int]]]:
    """Each distinct prompt's text and ids. Where the table's texts are chats, so are they."""
    rows = list({row.identity: row for row in _rows(config)}.values())
    ids = prompt_ids(config, backbone, rows, _max_new_tokens(config), reads_chats)
    return [row.text for row in rows], ids


def with_replies(
    effect: Effect | None, config: Config, backbone: Backbone, layer: int, probe: SavedProbe
) -> Effect:
    """`effect`, which is None without `steer.answers`, with `replies` and their costs."""
    texts = probe.record.texts
    prompts, ids = read_prompts(config, backbone, texts.reads_chats)
    step, strengths = probe.steering_step.cpu(), sorted(config.steer.strengths)
    steps = {False: step, True: random_steps(step, config.seed, 1)[0]}
    signed = sorted({sign * strength for strength in strengths for sign in (-1, 1)} - {0})
    shifts: dict[tuple[float, bool], Shift | None] = {(0.0, False): None}
    for control, strength in product(steps, signed):
        shift = Shift(layer, strength * steps[control], texts.spares_first_token)
        shifts[strength, control] = shift
    generator = generator_of(backbone, config.trainer.accelerator)
    found = _generate(generator, ids, _max_new_tokens(config), list(shifts.values()))
    replies = [
        SteeredReply(prompt=prompt, strength=strength, control=control, text=text, kl_bits=bits)
        for prompt, by_shift in zip(prompts, found, strict=True)
        for (strength, control), (text, bits) in zip(shifts, by_shift, strict=True)
    ]

    def cost(strength: float, control: bool) -> float:
        wanted = abs(strength), control
        costs = [
            reply.kl_bits for reply in replies if (abs(reply.strength), reply.control) == wanted
        ]
        return fmean(costs or [0])

    effect = effect or Effect(intervals={})
    effect.strengths = effect.strengths or [
        Effect.from_json({"strength": strength, "intervals": {}}) for strength in strengths
    ]
    for row in effect.strengths:
        strength = row["strength"]
        row.update(kl_bits=cost(strength, False), control_kl_bits=cost(strength, True))
    effect.replies = replies
    return effect


def random_steps(step: Tensor, seed: int, count: int) -> Tensor:
    """[count, dim], each as long as `step`. The first is the control, whatever `count` is."""
    drawn = np.random.default_rng(seed).normal(size=(count, len(step)))
    return normalize(torch.from_numpy(drawn).float(), dim=1) * step.norm()


def _generate(
    generator: Generator,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    shifts: Sequence[Shift | None],
) -> Iterator[Sequence[tuple[str, float]]]:
    """For each prompt, each shift's reply and its cost against the first."""
    with progress_bars() as bars:
        bar = bars.add_task("Writing replies", total=len(prompts) * len(shifts))

        def replies_to(part: Sequence[list[int]], shift: Shift | None) -> list[Reply]:
            found: dict[int, Reply] = {}
            for batch in generator.generate(part, max_new_tokens, shift):
                found |= batch
                bars.advance(bar, len(batch))
            return [found[index] for index in range(len(part))]

        for start in range(0, len(prompts), PROMPTS_AT_ONCE):
            part = prompts[start : start + PROMPTS_AT_ONCE]
            clean = replies_to(part, shifts[0])
            by_shift = [[(reply.text, 0.0) for reply in clean]]
            for shift in shifts[1:]:
                pairs = zip(clean, replies_to(part, shift), strict=True)
                by_shift.append([(after.text, _kl_bits(before, after)) for before, after in pairs])
            yield from zip(*by_shift, strict=True)


def _kl_bits(clean: Reply, edited: Reply) -> float:
    """KL(clean, edited) of the first token. A token that the model never writes adds nothing."""
    before, after = clean.first_token.double(), edited.first_token.double()
    return max(float((before.exp() * (before - after)).nansum()) / math.log(2), 0.0)


def _max_new_tokens(config: Config) -> int:
    return config.steer.max_new_tokens or MAX_NEW_TOKENS


def _rows(config: Config) -> list[Row]:
    path, encoding = located(str(config.steer.prompts)), config.data.encoding
    template = config.data.prompt
    # A line fills the table's own template if that has just one column to fill.
    gaps = Prompt.parse(template).columns if template else ()
    if lines := read_text_lines(path, encoding, gaps[0] if len(gaps) == 1 else "text"):
        asked = Columns.of("text", "label", "span", None, template if len(gaps) == 1 else None)
        return RowReader(lines, replace(asked, needs_labels=False)).rows()
    with suppress(MissingColumns):
        if template:
            return read_unlabelled(path, prompt=template, encoding=encoding)
    columns = [config.data.text_column]
    columns += [name for name in PROMPT_COLUMNS if name not in columns]
    for column in columns:
        with suppress(MissingColumns):
            return read_unlabelled(path, text_column=column, encoding=encoding)
    raise UserError(
        f"steer.prompts: {path} has none of the columns {', '.join(map(repr, columns))}. For a "
        "prompt on each line, give the file a name that ends in .txt, and no tabs."
    )
