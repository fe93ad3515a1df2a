"""An LSTM language model that runs on with an edit."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from backbones.corpus import word_spans
from backbones.editing.base import Edit, Editor, Query, Spelling
from backbones.editing.batch import Batch
from backbones.lstm.layers import run_layers
from backbones.lstm.vocabulary import Vocabulary
from backbones.ranges import ranges_of
from backbones.text import Text
from lightprobe.core.errors import UserError


@dataclass
class LstmEditor(Editor):
    """An edit changes what a layer hands upwards. Its own memory, along the sentence, stays."""

    name: str
    vocabulary: Vocabulary
    prefix: list[int]
    load: Callable[[], tuple[Tensor, nn.ModuleList]]
    """Gives the embeddings and the layers."""
    decoder: list[Tensor]
    """The output layer's weight [words, width], and its bias if it has one."""
    device: torch.device
    max_tokens: int

    @property
    def window(self) -> int:
        return sys.maxsize

    def spell(self, texts: Sequence[Text]) -> list[Spelling]:
        rows = [np.array(self.vocabulary.look_up(text.words)) for text in texts]
        return [
            Spelling(self.prefix, ids, (), ranges_of(np.ones_like(ids)), np.arange(len(ids)))
            for ids in rows
        ]

    def spell_answer(self, answer: str, after: Text) -> list[int]:
        ids = self.vocabulary.look_up(answer[start:end] for start, end in word_spans(answer))
        if not ids or self.vocabulary.unknown in ids:
            raise UserError(f"steer.answers: {answer!r} is not in the vocabulary of {self.name}.")
        return ids

    @torch.no_grad()
    def run(self, queries: Sequence[Query], edits: Sequence[Edit]) -> Tensor:
        embeddings, lstms = self.load()
        lstms, batch = lstms.to(self.device), Batch(queries, embeddings.device)
        self.decoder = [part.to(self.device, torch.float32) for part in self.decoder]
        clean = run_layers(lstms, embeddings[batch.ids].to(self.device))

        def top_after(edit: Edit) -> Tensor:
            return run_layers(lstms[edit.layer :], batch.apply(edit, clean[edit.layer]))[-1]

        def score(top: Tensor) -> Tensor:
            return batch.log_probabilities(nn.functional.linear(top[batch.scored], *self.decoder))

        return torch.stack([score(clean[-1]), *(score(top_after(edit)) for edit in edits)])
