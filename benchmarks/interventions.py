"""Erasing and steering at every layer, against a plain loop of batched, hooked forward passes.

LIGHTPROBE_DATA=folder python benchmarks/interventions.py

Use an idle machine. Both sides have the model loaded and are given the same erasers, directions
and tokens, so only the passes are timed, with lightprobe's trials. The plain loop sorts its batches
by length, runs the clean pass once, and reads both answers off one pass.

The model is DistilGPT2. Only lightprobe's side multiplies through oneDNN.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from timing import timed
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from backbones import HuggingFaceBackbone, Text
from backbones.editor import Edit
from backbones.scoring import ProbedText, answer_bits, token_losses
from datamodules import load_table, load_treebank
from probes import Eraser

MODEL = "distilbert/distilgpt2"
CPU = torch.device("cpu")
BATCH = 32
STRENGTHS = (0.25, 0.5, 1, 1.5, 2)
ANSWERS = (" is", " are")
ROUNDING = 2e-3
"""In bits: by how much the two sides' answers may differ."""

Race = tuple[Callable[[], np.ndarray], Callable[[], np.ndarray]]


class PlainLoop:
    def __init__(self, texts: Sequence[Text]) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.texts = [self.tokenizer.bos_token + text.string for text in texts]

    def batches(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The numbers of some texts, their ids and their mask."""
        rows = [torch.tensor(ids) for ids in self.tokenizer(self.texts)["input_ids"]]
        for chosen in torch.tensor([len(ids) for ids in rows]).argsort().split(BATCH):
            ids = pad_sequence([rows[n] for n in chosen], batch_first=True, padding_value=-1)
            yield chosen, ids.clamp(min=0), ids >= 0

    @torch.no_grad()
    def logits(
        self, ids: Tensor, mask: Tensor, edit: Edit | None, edited: Tensor, rows: Tensor
    ) -> Tensor:
        def hook(_: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
            states = args[0].clone()
            states[edited] = edit.change(states[edited], rows[edited.nonzero()[:, 0]])
            return states, *args[1:]

        modules = [*self.model.transformer.h, self.model.lm_head]
        with modules[edit.layer].register_forward_pre_hook(hook) if edit else nullcontext():
            return self.model(ids, attention_mask=mask.long(), use_cache=False).logits

    def losses(self, edits: Sequence[Edit]) -> np.ndarray:
        totals, count = np.zeros(1 + len(edits)), 0
        for rows, ids, mask in self.batches():
            edited = mask & (torch.arange(mask.shape[1]) > 0)
            targets = ids.masked_fill(~edited, -100).roll(-1, 1).flatten()
            count += int(edited.sum())
            for index, edit in enumerate([None, *edits]):
                logits = self.logits(ids, mask, edit, edited, rows).flatten(0, 1)
                totals[index] += cross_entropy(logits, targets, reduction="sum").item()
        return totals / count / math.log(2)

    def odds(self, edits: Sequence[Edit]) -> np.ndarray:
        found = torch.zeros(1 + len(edits), len(self.texts))
        [first], [second] = self.tokenizer(list(ANSWERS))["input_ids"]
        for rows, ids, mask in self.batches():
            last = torch.arange(mask.shape[1]) == mask.sum(1, keepdim=True) - 1
            for index, edit in enumerate([None, *edits]):
                logits = self.logits(ids, mask, edit, last, rows)[last]
                found[index, rows] = logits[:, second] - logits[:, first]
        return found.numpy() / math.log(2)


def word_vectors(backbone: HuggingFaceBackbone, texts: Sequence[Text]) -> list[Tensor]:
    """For each text, [layers, words, dim]."""
    found, layers = {}, range(len(backbone.widths))
    for encoded in backbone.encode(texts, layers, CPU):
        stacked = torch.stack([encoded.vectors[layer] for layer in layers])
        sizes = [len(texts[index].words) for index in encoded.indices]
        found.update(zip(encoded.indices, stacked.split(sizes, dim=1), strict=True))
    return [found[index] for index in range(len(texts))]


def erasing(sentences: int) -> Race:
    backbone, splits = HuggingFaceBackbone(MODEL), load_treebank("en_ewt", limit=sentences).splits
    train, test = (
        [sentence.text("spaces") for sentence in splits[name]] for name in ("train", "test")
    )
    tags = np.array([tag for sentence in splits["train"] for tag in sentence.upos])
    edits = [
        Edit(layer, lambda states, _, eraser=eraser: eraser(states))
        for layer, vectors in enumerate(torch.cat(word_vectors(backbone, train), dim=1))
        for labels in (tags, np.random.default_rng(0).permutation(tags))
        for eraser in [Eraser.fit(vectors, labels).to(CPU, torch.float32)]
    ]
    backbone.editor(CPU).load()
    return (
        lambda: token_losses(backbone.editor(CPU), test, edits, 0).bits.mean(1),
        partial(PlainLoop(test).losses, edits),
    )


def steering(rows: int) -> Race:
    backbone = HuggingFaceBackbone(MODEL, pooling="last")
    splits = load_table("sample/subjects.csv", split_column="split", limit=rows).splits
    train, test = (
        [Text.from_words(row.text.split()) for row in splits[k]] for k in ("train", "test")
    )
    plural, is_plural = (
        torch.tensor([row.label == "plural" for row in splits[name]]) for name in ("train", "test")
    )
    last = torch.stack([vectors[:, -1] for vectors in word_vectors(backbone, train)])
    steps, signs = last[plural].mean(0) - last[~plural].mean(0), 1 - 2 * is_plural[:, None]
    random = torch.randn(steps.shape[1], generator=torch.Generator().manual_seed(0))
    edits = [
        Edit(layer, lambda states, rows, shift=strength * direction: states + signs[rows] * shift)
        for layer, step in enumerate(steps)
        for strength in STRENGTHS
        for direction in (step, random * step.norm() / random.norm())
    ]
    prompts = [ProbedText(text, (0, len(text.words))) for text in test]
    backbone.editor(CPU).load()
    return (
        lambda: np.diff(answer_bits(backbone.editor(CPU), prompts, ANSWERS, edits, "last"))[..., 0],
        partial(PlainLoop(test).odds, edits),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=100, help="of EWT's test split, to erase")
    parser.add_argument("--rows", type=int, default=120, help="of the bundled table, to steer")
    parser.add_argument("--repeats", type=int, default=1)
    args, differ = parser.parse_args(), []
    print(f"{MODEL}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for name, target, race in (
        ("erase", 1.5, partial(erasing, args.sentences)),
        ("steer", 4, partial(steering, args.rows)),
    ):
        sides = race()
        turns = [[*map(timed, sides)] for _ in range(args.repeats)]
        ours, plain = (median(turn[side][0] for turn in turns) for side in (0, 1))
        gap = np.abs(turns[0][0][1] - turns[0][1][1]).max()
        print(
            f"{name}: {ours:.1f} s against {plain:.1f} s, {plain / ours:.2f}x, target {target}. "
            f"The answers differ by at most {gap:.1e} bits."
        )
        differ += [name] * bool(not gap < ROUNDING)
    if differ:
        raise SystemExit(f"The answers differ: {', '.join(differ)}.")


if __name__ == "__main__":
    main()
