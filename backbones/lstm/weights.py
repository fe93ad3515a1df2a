"""An LSTM's weights and vocabulary on disk, in the layout of Gulordava et al. and Jumelet et al."""

import json
import pickle
import shlex
import zipfile
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from lightprobe_core.errors import UserError
from lightprobe_core.lines import read_lines
from lightprobe_core.storage import atomic_write, check_format

UNKNOWN = "<unk>"
END = "<eos>"
FORMAT = 1
RECORD_FILE = "pretraining.json"
DAMAGED_RECORD = (json.JSONDecodeError, UnicodeError, KeyError, TypeError)
"""What reading one raises."""
WEIGHTS_FILE = "model.pt"
VOCAB_FILE = "vocab.txt"
EMBEDDINGS = "encoder.weight"
LAYER_PARTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Vocabulary:
    """Words and their ids. The two special symbols are not words, and so are not in `ids`."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self.ids = {token: index for index, token in enumerate(tokens)}
        self.unknown = self.ids.pop(UNKNOWN)
        self.end = self.ids.pop(END)

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def from_text(cls, lines: Iterable[list[str]], min_count: int, max_size: int) -> Self:
        """The commonest words of a text, in order of frequency."""
        counts = Counter(word for line in lines for word in line)
        del counts[UNKNOWN], counts[END]
        words = [word for word, count in counts.most_common(max_size - 2) if count >= min_count]
        return cls([UNKNOWN, END, *words])

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a `vocab.txt`."""
        lines = read_lines(path, encoding_option="iconv --from-code")
        tokens = [line.strip(" \t") for _, line in lines]
        while tokens and not tokens[-1]:
            tokens.pop()
        for symbol in (UNKNOWN, END):
            if symbol not in tokens:
                raise UserError(f"{path} has no line {symbol}. It must hold one word per line.")
        return cls(tokens)

    def write(self, path: Path) -> None:
        """Write a `vocab.txt`."""
        with atomic_write(path) as partial:
            partial.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")

    def look_up(self, words: Iterable[str]) -> list[int]:
        """The id of each word, or that of `<unk>`."""
        return [self.ids.get(word, self.unknown) for word in words]


def find_weights(path: Path) -> Path:
    """The checkpoint that a file or folder stands for."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise UserError(
            f"backbone.name: {path} is not a file or folder, nor one of: demo, gulordava."
        )
    if (record := path / RECORD_FILE).is_file():
        with suppress(*DAMAGED_RECORD):  # The weights do not need the record.
            check_format(record, json.loads(record.read_bytes())["format"], FORMAT)
    found = sorted(
        file for file in path.iterdir() if file.suffix in (".pt", ".pth", ".safetensors")
    )
    if not found:
        raise UserError(
            f"{path} holds no .pt or .safetensors file. If its pretraining was cut short, run the "
            "same command again."
        )
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise UserError(f"{path} holds several checkpoints ({names}). Name one in backbone.name.")
    return found[0]


def find_vocab(weights_file: Path, given: str | None, option: str) -> Path:
    """The vocabulary that the user names with `option`, or else the one beside the weights."""
    path = Path(given).expanduser() if given else weights_file.with_name(VOCAB_FILE)
    if not path.is_file():
        raise UserError(f"There is no vocabulary at {path}. Name its file with {option}.")
    return path


def read_vocabulary(path: Path, weights: Mapping[str, Tensor]) -> Vocabulary:
    """A vocabulary with one word for each embedding."""
    vocabulary = Vocabulary.read(path)
    if len(vocabulary) != len(weights[EMBEDDINGS]):
        raise UserError(
            f"{path} has {len(vocabulary):,} words, but the model has embeddings for "
            f"{len(weights[EMBEDDINGS]):,}. Use the vocabulary that it was trained with."
        )
    return vocabulary


def read_weights(path: Path) -> Mapping[str, Tensor]:
    """A checked state dict, memory-mapped where the format allows. It runs none of the file."""
    weights: Any
    try:
        if path.suffix == ".safetensors":
            weights = safetensors.torch.load_file(path)
        else:
            weights = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} is not a plain state dict, and unpickling it could run code. If it is a "
            f"whole pickled RNNModel, convert it: lightprobe convert {shlex.quote(str(path))} "
            "--out FOLDER"
        ) from None
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"Cannot read {path} as a checkpoint: {error!r}") from None
    if isinstance(weights, Mapping):
        weights = weights.get("state_dict", weights)
    check_layout(weights, path)
    return weights


def check_empty(out: Path) -> None:
    """Refuse to put a model where anything but hidden files, such as a lock, lies already."""
    if out.is_file() or any(out.glob("[!.]*")):
        raise UserError(f"{out} is not an empty folder. Choose another --out.")


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    """Save a plain state dict."""
    # Given a path, torch would put the temporary name in the file, and so in its digest.
    with atomic_write(path) as partial, partial.open("wb") as file:
        torch.save(dict(weights), file)


def layer_widths(weights: Mapping[str, Tensor]) -> list[int]:
    """The width of the embeddings and of each LSTM layer."""
    widths = [weights[EMBEDDINGS].shape[-1]]
    while (key := f"rnn.weight_hh_l{len(widths) - 1}") in weights:
        widths.append(weights[key].shape[-1])
    return widths


def check_layout(weights: object, path: Path) -> None:
    """Refuse anything but embeddings under a stack of one-way LSTM layers."""
    refusal = f"{path} is not an LSTM language model in the layout of Gulordava et al."
    if not isinstance(weights, Mapping):
        raise UserError(f"{refusal}: it holds no state dict.")
    shapes = {key: tuple(value.shape) for key, value in weights.items() if torch.is_tensor(value)}
    matrices = [key for key in weights if str(key).startswith("rnn.weight")]
    for key in (EMBEDDINGS, "rnn.weight_hh_l0", *matrices):
        if len(shapes.get(key, ())) != 2:
            raise UserError(f"{refusal}: it has no matrix {key}.")
    expected = {}
    for layer, (below, width) in enumerate(pairwise(layer_widths(weights))):
        sizes = [(4 * width, below), (4 * width, width), (4 * width,), (4 * width,)]
        for part, size in zip(LAYER_PARTS, sizes, strict=True):
            expected[f"rnn.{part}_l{layer}"] = size
    for key in [*expected, *(key for key in shapes if key.startswith("rnn."))]:
        if shapes.get(key) != expected.get(key):
            raise UserError(
                f"{refusal}: {key} is {shapes.get(key, 'missing')}, where an LSTM has "
                f"{expected.get(key, 'none')}."
            )
