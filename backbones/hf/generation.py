"""Greedy replies of a causal Hugging Face model, in batches, with or without an edit."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from backbones.batching import map_bands, pad_ids
from backbones.generator import Generator, Reply, Shift
from backbones.hf.live_editing import editing_live
from backbones.hf.sites import Site
from backbones.hf.token_reader import HuggingFaceTokenReader
from backbones.hf.tokenizer import ids_named_by
from backbones.text import Text
from lightprobe_core.errors import UserError

ROUNDING = 2e-4
"""Of the mean natural log-probability over a vocabulary, in float32."""


@dataclass
class HuggingFaceGenerator(Generator):
    name: str
    reader: HuggingFaceTokenReader
    load: Callable[[], Any]
    """Gives the model with its language-model head."""
    max_tokens: Callable[[], int]
    """Gives the size of a batch, which may depend on the memory that the model leaves."""
    site: Site | None = None

    @property
    def window(self) -> int:
        return self.reader.architecture.window(None, self.reader.tokenizer)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.reader.template.sample)

    def tokenize(self, prompts: Sequence[Text]) -> list[list[int]]:
        # A closing token would tell the model that the text is over.
        return [[*text.prefix, *text.ids.tolist()] for text in self.reader.model_inputs(prompts)]

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, shift: Shift | None = None
    ) -> Iterator[dict[int, Reply]]:
        def run(batch: np.ndarray) -> dict[int, Reply]:
            replies = self._replies([prompts[index] for index in batch], max_new_tokens, shift)
            return dict(zip(batch.tolist(), replies, strict=True))

        lengths = np.array([len(ids) for ids in prompts], np.int64)
        bands = 0 * lengths if self._ignores_padding else lengths
        return map_bands(run, lengths + max_new_tokens, bands, self.max_tokens())

    @cached_property
    def _ignores_padding(self) -> bool:
        """A recurrent model may read its pads, and some others count positions from them."""
        short, long = [5, 6, 7], list(range(5, 14))
        alone, padded = (self._replies(batch, 2, None)[0] for batch in ([short], [short, long]))
        rounding = max(ROUNDING, 16 * torch.finfo(self.load().dtype).eps)
        gap = float((alone.first_token - padded.first_token).nan_to_num().abs().mean())
        return max(gap, abs(alone.confidence - padded.confidence)) < rounding

    @cached_property
    def _end_ids(self) -> list[int]:
        """A chat model ends its turn with a token that only one of these may name."""
        sources = self.load().generation_config, self.reader.tokenizer
        return sorted(ids_named_by(sources, "eos_token_id"))

    def _replies(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, shift: Shift | None
    ) -> list[Reply]:
        # A checkpoint's own settings may sample or penalise repeats. The copy shares the weights.
        model = copy.copy(self.load())
        model.generation_config = GenerationConfig(
            max_new_tokens=max_new_tokens, eos_token_id=self._end_ids or None, pad_token_id=0
        )
        ids, mask = pad_ids(prompts, model.device, side="left")
        recorder = _Recorder()
        with self._shifting(shift) if shift else nullcontext():
            written = model.generate(
                input_ids=ids, attention_mask=mask, logits_processor=LogitsProcessorList([recorder])
            )
        rows = written[:, ids.shape[1] :].tolist(), torch.stack(recorder.chosen, 1).cpu()
        return [*map(self._reply, *rows, recorder.first_token)]

    def _shifting(self, shift: Shift) -> Any:
        def change(states: Tensor) -> Tensor:
            return states + shift.step.to(states)

        return editing_live(self.load(), shift.layer, change, self.site, shift.spares_first_token)

    def _reply(self, ids: list[int], log_p: Tensor, first_token: Tensor) -> Reply:
        size = next((place for place, id_ in enumerate(ids) if id_ in self._end_ids), len(ids))
        if not (confidence := log_p[: max(size, 1)].mean()).isfinite():
            raise UserError(
                f"{self.name} gave a probability of NaN, which can mean an overflow. Try "
                "backbone.dtype=float32 or, with an edit, smaller steer.strengths."
            )
        text = self.reader.tokenizer.decode(ids[:size], skip_special_tokens=True)
        return Reply(text.strip(), float(confidence), size == len(ids), first_token)


class _Recorder(LogitsProcessor):
    """Keeps what a reply needs, where the logits of every step would take gigabytes."""

    def __init__(self) -> None:
        self.chosen: list[Tensor] = []
        """For each step, [batch]: the log-probability of the likeliest token."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        log_p = scores.float().log_softmax(-1)
        if not self.chosen:
            self.first_token = log_p.cpu()
        self.chosen.append(log_p.amax(-1))
        return scores
