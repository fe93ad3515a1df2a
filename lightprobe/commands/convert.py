"""Convert a pickled LSTM or pickled gensim vectors to files that are safe to load."""

import argparse
from pathlib import Path

from lightprobe_core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a whole pickled model.RNNModel, or `gulordava` to download the original"
    )
    parser.add_argument(
        "--out", type=Path, metavar="PATH", help="a new folder (gulordava: by default, the cache)"
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--vocab", metavar="FILE", help="default: vocab.txt beside the source")
    either.add_argument(
        "--trust-pickle",
        action="store_true",
        help="the source is gensim's pickle, and may run any code; --out is a .bin or .txt file",
    )


def run(args: argparse.Namespace) -> None:
    if args.out is None and (args.source != "gulordava" or args.trust_pickle):
        raise UserError("convert needs --out.")
    if args.trust_pickle:
        from backbones.static.pretrain import convert_pickle

        convert_pickle(Path(args.source), args.out)
        print(f"Probe them with: backbone.kind=static backbone.name={args.out}")
        return

    from backbones.lstm.convert import convert_lstm, fetch_gulordava, gulordava_folder
    from backbones.lstm.weights import check_empty

    if args.out:
        check_empty(args.out)  # Before a long download.
    if args.source != "gulordava":
        convert_lstm(Path(args.source), args.vocab, args.out)
    elif args.out or not gulordava_folder().exists():
        convert_lstm(*fetch_gulordava(args.vocab), args.out or gulordava_folder())
    print(f"Probe it with: backbone.kind=lstm backbone.name={args.out or 'gulordava'}")
