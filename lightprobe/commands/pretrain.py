"""Train an LSTM language model, word2vec or fastText on plain text."""

import argparse
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from backbones.pretrain_settings import LstmSettings, SkipGramSettings
from lightprobe_core.errors import UserError

SETTINGS: dict[str, Any] = {
    "lstm": LstmSettings,
    "word2vec": SkipGramSettings,
    "fasttext": SkipGramSettings,
}
HELP = {
    "epochs": "passes over the text",
    "min_count": "leave rarer words out of the vocabulary",
    "tokenized": "split at whitespace only, and leave punctuation as it is",
    "encoding": "of the text files",
    "seed": "of the first weights and the order of training",
    "layers": "LSTM layers",
    "hidden": "width of the embeddings and of each layer",
    "batch_size": "passages per step",
    "bptt": "words of each passage per step",
    "lr": "peak learning rate",
    "dropout": "on the embeddings and after each layer",
    "samples": "words drawn for the sampled softmax; 0 trains with the full softmax",
    "max_vocab": "keep only the commonest words",
    "dim": "width of the vectors",
    "window": "words of context on each side",
    "workers": "threads; only 1 gives the same vectors every time",
    "buckets": "hash buckets for fastText's character n-grams",
}
LSTM_OPTIONS = ("valid", "test", "accelerator", "precision", "checkpoints")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=SETTINGS, default="lstm", help="default: lstm")
    parser.add_argument("--train", type=Path, required=True, metavar="FILE", help="text, or .gz")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="PATH", help="lstm: a folder; else a file"
    )
    lstm = parser.add_argument_group("lstm only")
    lstm.add_argument("--valid", type=Path, metavar="FILE", help="picks the best epoch (required)")
    lstm.add_argument("--test", type=Path, metavar="FILE", help="scored once, at the end")
    lstm.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], help="default: auto")
    lstm.add_argument(
        "--precision",
        choices=["auto", "float32", "bfloat16"],
        help="default: auto, which is float32",
    )
    lstm.add_argument(
        "--checkpoints", type=int, metavar="N", help="also keep the model at N log-spaced steps"
    )
    vectors = parser.add_argument_group("word2vec and fasttext only")

    for name, text in HELP.items():
        defaults = [getattr(kind, name, None) for kind in (LstmSettings, SkipGramSettings)]
        group = vectors if defaults[0] is None else lstm if defaults[1] is None else parser
        default, *other = dict.fromkeys(value for value in defaults if value is not None)
        if isinstance(default, bool):
            group.add_argument(_flag(name), action="store_true", default=None, help=text)
        else:
            shown = f"{default} for lstm, else {other[0]}" if other else default
            group.add_argument(_flag(name), type=type(default), help=f"{text} (default: {shown})")


def run(args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in (*HELP, *LSTM_OPTIONS)}
    given = {name: value for name, value in given.items() if value is not None}
    names = {field.name for field in fields(SETTINGS[args.kind])}
    allowed = {"lstm": names | {*LSTM_OPTIONS}, "word2vec": names - {"buckets"}, "fasttext": names}
    if ignored := [_flag(name) for name in given if name not in allowed[args.kind]]:
        raise UserError(f"pretrain {args.kind} takes no {', '.join(ignored)}.")
    settings = SETTINGS[args.kind](**{name: given[name] for name in names & given.keys()})
    (_run_lstm if args.kind == "lstm" else _run_skip_gram)(args, settings)


def _run_lstm(args: argparse.Namespace, settings: LstmSettings) -> None:
    if args.valid is None:
        raise UserError("pretrain lstm needs --valid: held-out text that picks the best epoch.")
    from backbones.lstm.pretrain import KEPT_FOLDER, pretrain_lstm

    texts = {split: path for split in ("train", "valid", "test") if (path := getattr(args, split))}
    perplexities = pretrain_lstm(
        texts,
        args.out,
        settings,
        args.accelerator or "auto",
        args.precision or "auto",
        checkpoints=args.checkpoints or 0,
    )
    print("Perplexity:", ", ".join(f"{split} {value:.1f}" for split, value in perplexities.items()))
    print(f"Probe it with: backbone.kind=lstm backbone.name={args.out}")
    if args.checkpoints:
        pattern = shlex.quote(f"grid.backbone.name={args.out / KEPT_FOLDER / '*'}")
        print(f"Probe its checkpoints with: backbone.kind=lstm {pattern}")


def _run_skip_gram(args: argparse.Namespace, settings: SkipGramSettings) -> None:
    from backbones.static.pretrain import pretrain_skip_gram

    words = pretrain_skip_gram(args.kind, args.train, args.out, settings)
    print(f"Saved vectors for {words:,} words.")
    print(f"Probe them with: backbone.kind=static backbone.name={args.out}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
