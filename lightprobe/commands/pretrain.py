"""The commands that make a backbone's files: `pretrain` and `convert`.

Each imports its training code late, since an LSTM needs torch and static vectors need gensim.
"""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from backbones.pretrain_settings import LstmSettings, SkipGramSettings
from lightprobe_core.errors import UserError


def pretrain(
    kind: Literal["lstm", "word2vec", "fasttext"], train: Path, out: Path, **options: Any
) -> None:
    """`options` holds only those that were given."""
    settings_type: Any = LstmSettings if kind == "lstm" else SkipGramSettings
    names = {field.name for field in fields(settings_type)}
    allowed = {
        "lstm": names | {"valid", "test", "accelerator", "precision", "checkpoints"},
        "word2vec": names - {"buckets"},
        "fasttext": names,
    }
    if ignored := [f"--{name.replace('_', '-')}" for name in options if name not in allowed[kind]]:
        raise UserError(f"pretrain {kind} takes no {', '.join(ignored)}.")
    settings = settings_type(**{name: options.pop(name) for name in names & options.keys()})
    if kind == "lstm":
        _pretrain_lstm(train, out, settings, **options)
    else:
        _pretrain_skip_gram(kind, train, out, settings)


def _pretrain_lstm(
    train: Path,
    out: Path,
    settings: LstmSettings,
    valid: Path | None = None,
    test: Path | None = None,
    accelerator: str = "auto",
    precision: Literal["auto", "float32", "bfloat16"] = "auto",
    checkpoints: int = 0,
) -> None:
    if valid is None:
        raise UserError("pretrain lstm needs --valid: held-out text that picks the best epoch.")
    from backbones.lstm.pretrain import KEPT_FOLDER, pretrain_lstm

    texts = {"train": train, "valid": valid} | ({"test": test} if test else {})
    perplexities = pretrain_lstm(
        texts, out, settings, accelerator, precision, checkpoints=checkpoints
    )
    print("Perplexity:", ", ".join(f"{split} {value:.1f}" for split, value in perplexities.items()))
    print(f"Probe it with: backbone.kind=lstm backbone.name={out}")
    if checkpoints:
        pattern = shlex.quote(f"grid.backbone.name={out / KEPT_FOLDER / '*'}")
        print(f"Probe its checkpoints with: backbone.kind=lstm {pattern}")


def _pretrain_skip_gram(
    kind: Literal["word2vec", "fasttext"], train: Path, out: Path, settings: SkipGramSettings
) -> None:
    from backbones.static.pretrain import pretrain_skip_gram

    words = pretrain_skip_gram(kind, train, out, settings)
    print(f"Saved vectors for {words:,} words.")
    print(f"Probe them with: backbone.kind=static backbone.name={out}")


def convert(source: str, out: Path | None, vocab: str | None, trust_pickle: bool) -> None:
    if out is None and (source != "gulordava" or trust_pickle):
        raise UserError("convert needs --out.")
    if out and trust_pickle:
        from backbones.static.pretrain import convert_pickle

        convert_pickle(Path(source), out)
        print(f"Probe them with: backbone.kind=static backbone.name={out}")
        return

    from backbones.lstm.convert import convert_lstm, fetch_gulordava, gulordava_folder
    from backbones.lstm.weights import check_empty

    if out:
        check_empty(out)  # Before a long download.
    if out and source != "gulordava":
        convert_lstm(Path(source), vocab, out)
    elif out or not gulordava_folder().exists():
        convert_lstm(*fetch_gulordava(vocab), out or gulordava_folder())
    print(f"Probe it with: backbone.kind=lstm backbone.name={out or 'gulordava'}")
