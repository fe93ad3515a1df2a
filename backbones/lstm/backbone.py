"""A word-level LSTM language model as a backbone, in separate layers that can each be edited."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from backbones.base import Backbone, Encoded, Init, Pieces, TokenTable
from backbones.batching import map_batches, pad_ids
from backbones.corpus import word_spans
from backbones.editor import Edit, Editor, ModelInput, Query, QueryBatch
from backbones.lstm import demo
from backbones.lstm.convert import gulordava_folder
from backbones.lstm.weights import (
    EMBEDDINGS,
    LAYER_PARTS,
    Vocabulary,
    find_vocab,
    find_weights,
    layer_widths,
    read_vocabulary,
    read_weights,
)
from backbones.ranges import ranges_of
from backbones.text import Text
from lightprobe_core.errors import UserError
from lightprobe_core.storage import file_digest


@dataclass
class LstmBackbone(Backbone):
    """An LSTM in the layout of Gulordava et al. (2018) and Jumelet et al. (2021).

    A word's vector at layer N is the hidden state of the Nth LSTM layer after reading that word.
    """

    name: str
    """A checkpoint, a folder that holds one, `gulordava` or `demo`."""
    init: Init = "pretrained"
    init_seed: int = 0
    vocab: str | None = None
    """The vocabulary, if it is not the `vocab.txt` beside the checkpoint."""
    start: Literal["zero", "eos"] = "zero"
    """Whether a sentence starts from a zero state, or after reading `. <eos>`."""
    max_tokens: int = 2048

    @cached_property
    def widths(self) -> Sequence[int]:
        if self.name == "demo":  # Known without training it.
            return [demo.SETTINGS.hidden] * (demo.SETTINGS.layers + 1)
        return layer_widths(read_weights(self._weights_file))

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        return {
            "kind": "lstm",
            "weights": file_digest(self._weights_file),
            "vocab": file_digest(self._vocab_file),
            "start": self.start,
            "init": self.init,
            "init_seed": None if self.init == "pretrained" else self.init_seed,
        }

    def encode(
        self, texts: Sequence[Text], layers: Sequence[int], device: torch.device
    ) -> Iterator[Encoded]:
        vocabulary, embeddings, lstms = self._model
        embeddings, lstms = embeddings.to(device), lstms[: max(layers)].to(device)
        prefix = self._prefix(vocabulary)

        @torch.no_grad()
        def run(batch: list[int]) -> Encoded:
            # Padding comes after the words, so a left-to-right model cannot feel it.
            rows = [prefix + vocabulary.look_up(texts[index].words) for index in batch]
            ids, mask = pad_ids(rows, device)
            is_word = mask.bool()
            is_word[:, : len(prefix)] = False
            states = _run_layers(lstms, embeddings[ids])
            unknown = ((ids == vocabulary.unknown) & is_word).sum(1).tolist()
            by_text = [+Counter(unknown_words=count) for count in unknown]
            vectors = {layer: states[layer][is_word] for layer in layers}
            return Encoded(batch, vectors, +Counter(unknown_words=sum(unknown)), by_text)

        lengths = [len(prefix) + len(text.words) for text in texts]
        return map_batches(run, lengths, self.max_tokens, item="text")

    def pieces(self, texts: Sequence[Text]) -> Pieces:
        vocabulary = Vocabulary.read(self._vocab_file)
        ids = vocabulary.look_up(word for text in texts for word in text.words)
        counts = +Counter(unknown_words=ids.count(vocabulary.unknown))
        return Pieces([[vocabulary.tokens[id_]] for id_ in ids], counts)

    def token_table(self) -> TokenTable:
        vocabulary, embeddings, _ = self._model
        words = list(vocabulary.ids)
        left_out = Counter(special_tokens=len(vocabulary) - len(words))
        return TokenTable(words, words, embeddings[list(vocabulary.ids.values())], left_out)

    def editor(self, device: torch.device) -> "LstmEditor":
        weights = read_weights(self._weights_file)
        vocabulary = read_vocabulary(self._vocab_file, weights)
        shapes = {
            "decoder.weight": (len(vocabulary), self.widths[-1]),
            "decoder.bias": (len(vocabulary),),
        }
        found = {key: weights[key] for key in shapes if key in weights}
        if "decoder.weight" not in found or any(found[key].shape != shapes[key] for key in found):
            raise UserError(
                f"interventions: {self._weights_file} has no decoder.weight and decoder.bias that "
                "fit its vocabulary, so it predicts no text."
            )
        return LstmEditor(
            self.name,
            vocabulary,
            self._prefix(vocabulary),
            lambda: self._model[1:],
            list(found.values()),
            device,
            self.max_tokens,
        )

    def release(self) -> None:
        vars(self).pop("_model", None)

    def _prefix(self, vocabulary: Vocabulary) -> list[int]:
        return [*vocabulary.look_up(["."]), vocabulary.end] if self.start == "eos" else []

    @cached_property
    def _weights_file(self) -> Path:
        if self.name == "demo":
            return find_weights(demo.demo_folder())
        if self.name == "gulordava":
            if not any(gulordava_folder().glob("*.pt")):
                raise UserError(
                    "The LSTM of Gulordava et al. is published as a pickle, which is only opened "
                    "when you ask. Download and convert it once with: lightprobe convert gulordava"
                )
            return find_weights(gulordava_folder())
        return find_weights(Path(self.name).expanduser())

    @cached_property
    def _vocab_file(self) -> Path:
        return find_vocab(self._weights_file, self.vocab, option="backbone.vocab")

    @cached_property
    def _model(self) -> tuple[Vocabulary, Tensor, nn.ModuleList]:
        """The vocabulary, its embeddings [words, width], and one `nn.LSTM` for each layer."""
        weights = read_weights(self._weights_file)
        vocabulary = read_vocabulary(self._vocab_file, weights)
        return vocabulary, *_build_layers(weights, self.init, self.init_seed)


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

    def tokenize(self, texts: Sequence[Text]) -> list[ModelInput]:
        rows = [np.array(self.vocabulary.look_up(text.words)) for text in texts]
        return [
            ModelInput(self.prefix, ids, (), ranges_of(np.ones_like(ids)), np.arange(len(ids)))
            for ids in rows
        ]

    def answer_ids(self, answer: str, after: Text) -> list[int]:
        ids = self.vocabulary.look_up(answer[start:end] for start, end in word_spans(answer))
        if not ids or self.vocabulary.unknown in ids:
            raise UserError(f"steer.answers: {answer!r} is not in the vocabulary of {self.name}.")
        return ids

    @torch.no_grad()
    def run(self, queries: Sequence[Query], edits: Sequence[Edit]) -> Tensor:
        embeddings, lstms = self.load()
        lstms, batch = lstms.to(self.device), QueryBatch(queries, embeddings.device)
        self.decoder = [part.to(self.device, torch.float32) for part in self.decoder]
        clean = _run_layers(lstms, embeddings[batch.ids].to(self.device))

        def top_after(edit: Edit) -> Tensor:
            return _run_layers(lstms[edit.layer :], batch.apply(edit, clean[edit.layer]))[-1]

        def score(top: Tensor) -> Tensor:
            return batch.log_probabilities(nn.functional.linear(top[batch.scored], *self.decoder))

        return torch.stack([score(clean[-1]), *(score(top_after(edit)) for edit in edits)])


def _build_layers(
    weights: Mapping[str, Tensor], init: Init, seed: int
) -> tuple[Tensor, nn.ModuleList]:
    """The embeddings [words, width], and one `nn.LSTM` for each layer."""
    generator = torch.Generator().manual_seed(seed)

    def load(key: str, is_random: bool, bound: float) -> Tensor:
        if is_random:
            return torch.empty(weights[key].shape).uniform_(-bound, bound, generator=generator)
        return weights[key].detach().to(torch.float32, copy=True)

    # The bounds are those with which these models begin their training.
    lstms = nn.ModuleList()
    for layer, (below, width) in enumerate(pairwise(layer_widths(weights))):
        parts = {
            f"{part}_l0": load(f"rnn.{part}_l{layer}", init != "pretrained", width**-0.5)
            for part in LAYER_PARTS
        }
        lstms.append(nn.LSTM(below, width, batch_first=True, device="meta"))
        lstms[-1].load_state_dict(parts, assign=True)
    return load(EMBEDDINGS, init == "random", 0.1), lstms.eval()


def _run_layers(lstms: Iterable[nn.Module], state: Tensor) -> list[Tensor]:
    """`state` and then each layer's output, all [batch, words, width]."""
    states = [state]
    # TF32 rounding would make a vector depend on the shape of its batch.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for lstm in lstms:
            states.append(lstm(states[-1])[0])
    return states
