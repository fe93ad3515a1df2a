"""The `lightprobe` command: every subcommand's arguments, and the exit status.

Each function in `COMMANDS` declares one subcommand. Its docstring is the help, and `run` names the
function in `lightprobe/commands/` that gets the arguments as keywords. That module is imported only
once the arguments and the config have passed, so `--help` and a typo never wait for torch.
"""

import gc
import pkgutil
import signal
import sys
import threading
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from backbones.pretrain_settings import LstmSettings, SkipGramSettings
from lightprobe_core.errors import UserError
from lightprobe_core.escapes import spelt_out
from lightprobe_core.process import without_collection


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 if cells of a study failed, or 2 for a mistake that the user can put right."""
    parser = build_parser()
    parsed, overrides = parser.parse_known_args(argv)
    arguments = vars(parsed)
    overrides = [*arguments.pop("settings", []), *overrides]
    if "overrides" in arguments:
        arguments["overrides"] = overrides
    elif overrides and "config" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    in_main_thread = threading.current_thread() is threading.main_thread()
    earlier = signal.signal(signal.SIGTERM, _terminate) if in_main_thread else None
    try:
        if "config" in arguments:
            from lightprobe.config.cells import load_experiment

            arguments["experiment"] = load_experiment(arguments.pop("config"), overrides)
        command = _import_command(arguments.pop("run"))
        return command(**arguments) or 0
    except (UserError, OSError) as error:
        for mistake in error.args if isinstance(error, UserError) else [error]:
            print(spelt_out(f"lightprobe: error: {mistake}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        if earlier is not None:
            signal.signal(signal.SIGTERM, earlier)


def _import_command(name: str) -> Any:
    """The garbage collector would walk torch's objects again and again, to free none."""
    had_torch = "torch" in sys.modules
    with without_collection():
        command = pkgutil.resolve_name(f"lightprobe.commands.{name}")
        if not had_torch:
            gc.freeze()
    return command


def _terminate(number: int, frame: object) -> NoReturn:
    # An exception, so that W&B runs close and partial files go.
    raise SystemExit(128 + number)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="lightprobe", description="Probe frozen language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for declare in COMMANDS:
        name, doc = declare.__name__, declare.__doc__
        declare(commands.add_parser(name, help=doc, description=doc, allow_abbrev=False))
    return parser


def _add_config(parser: ArgumentParser) -> None:
    """The command gets `experiment`: the config, with every unknown argument as an override."""
    parser.add_argument(
        "--config", required=True, metavar="FILE", help="a YAML file, or a shipped config's name"
    )
    parser.epilog = (
        "Any further key=value or --key=value overrides the file, such as backbone.layer=3. "
        "docs/config.md lists the keys."
    )


def probe(parser: ArgumentParser) -> None:
    """Probe each layer of a model for a table's labels. Short for `train --config table`."""
    parser.set_defaults(run="train:train", config="table", extract_only=False)
    parser.add_argument(
        "settings",
        action="append",
        type=_model_override,
        metavar="MODEL",
        help='a hub id or a folder, or several as "[base,tuned]"',
    )
    parser.add_argument(
        "settings",
        action="append",
        type="data.train={}".format,
        metavar="FILE",
        help='with the columns text and label, or a file for each class as "{a: a.txt, b: b.txt}"',
    )
    parser.add_argument("--dry-run", action="store_true", help="show the plan, and run nothing")
    parser.epilog = (
        "Any further key=value is a config key, such as data.label_column=sentiment or output=DIR. "
        "docs/config.md lists the keys."
    )


def _model_override(model: str) -> str:
    is_list = model.startswith("[") and model.endswith("]")
    return f"grid.backbone.name={model}" if is_list else f"backbone.name={model}"


def check(parser: ArgumentParser) -> None:
    """Show how a config's data will be read, and name every problem. Nothing is trained."""
    parser.set_defaults(run="check:check")
    _add_config(parser)
    parser.add_argument(
        "--show", dest="sentences", type=int, default=3, metavar="N", help="sentences (default: 3)"
    )


def train(parser: ArgumentParser) -> None:
    """Train and score the probes that a config describes."""
    parser.set_defaults(run="train:train")
    _add_config(parser)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="show the plan, and run nothing")
    instead.add_argument(
        "--extract-only", action="store_true", help="fill the vector cache, and train nothing"
    )


def report(parser: ArgumentParser) -> None:
    """Write a page, figures and tables from the stored results of a run or a study."""
    parser.set_defaults(run="results:report")
    parser.add_argument("folder", metavar="DIR", help="every finished cell under it is reported")


def compare(parser: ArgumentParser) -> None:
    """Test whether models differ at their chosen layers, or one model's layers from its chosen."""
    parser.set_defaults(run="results:compare")
    parser.add_argument("folders", nargs="+", metavar="DIR", help="runs, cells or whole studies")
    parser.add_argument("--metric", help="default: the task's headline")
    parser.add_argument("--all-pairs", action="store_true", help="test every two cells instead")


def predict(parser: ArgumentParser) -> None:
    """Label new text with a saved probe. Prints one line of JSON for each text."""
    parser.set_defaults(run="predict:predict")
    parser.add_argument(
        "probe_path", metavar="probe", type=Path, help="a run, a study, or a probe.safetensors"
    )
    parser.add_argument(
        "text",
        type=Path,
        help="a file such as training read, or a text on each line. For a probe of spans, a line "
        "is text<TAB>span or text<TAB>start<TAB>end",
    )
    parser.add_argument("--text-column", nargs="+", metavar="NAME", help="default: as in training")
    parser.add_argument(
        "--lines", dest="by_lines", action="store_true", help="read each line as one text"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--html", dest="page", type=Path, metavar="FILE", help="colour each token by its score"
    )
    form.add_argument("--conllu", action="store_true", help="print a parser's trees as CoNLL-U")
    parser.add_argument("--encoding", default="utf-8", help="of the text (default: utf-8)")
    parser.add_argument("--plugins", nargs="+", default=[], help="those that made the probe")
    parser.add_argument(
        "--model", metavar="FOLDER_OR_NAME", help="where its model is now, with the same weights"
    )
    parser.add_argument(
        "--allow-other-weights",
        action="store_true",
        help="accept a model that differs from the probe's, such as a quantised copy",
    )


def answer(parser: ArgumentParser) -> None:
    """Have a model answer a table's questions, and grade its replies. It resumes if stopped."""
    parser.set_defaults(run="answer:answer", overrides=[])
    parser.add_argument("model", metavar="MODEL", help="a causal model's name or folder")
    parser.add_argument("table", type=Path, metavar="FILE")
    parser.add_argument(
        "--question",
        required=True,
        metavar="COLUMN",
        help='of texts or chats, or a template of columns such as "Where is {city}?"',
    )
    parser.add_argument(
        "--gold", required=True, metavar="COLUMN", help="of the right answer, or a list of them"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="a new .csv, .tsv or .jsonl file"
    )
    parser.add_argument(
        "--max-new-tokens", type=int, default=32, metavar="N", help="of a reply (default: 32)"
    )
    parser.epilog = "Any further key=value says how to load or prompt it, such as backbone.dtype."


def extract(parser: ArgumentParser) -> None:
    """Export a layer's vectors, one safetensors file per split, as the backbone gave them."""
    parser.set_defaults(run="extract:extract")
    _add_config(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")


def cache(parser: ArgumentParser) -> None:
    """List the cached vectors, or delete some. Any of them can be extracted again."""
    actions = parser.add_subparsers(required=True)
    show = actions.add_parser("list", help="show each entry, the most recently used first")
    show.set_defaults(run="cache:show")
    prune = actions.add_parser("prune", help="delete the entries that meet every condition given")
    prune.set_defaults(run="cache:prune")
    prune.add_argument("--older-than", type=float, metavar="DAYS", help="since their last use")
    prune.add_argument("--backbone", metavar="NAME", help="as `list` shows it")
    prune.add_argument("--keep-gb", type=float, metavar="GB", help="all but the most recent GB")
    prune.add_argument("--all", dest="every", action="store_true")


def dashboard(parser: ArgumentParser) -> None:
    """Add lightprobe's dashboard to a W&B project. This needs a W&B login."""
    parser.set_defaults(run="results:dashboard")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="lightprobe", help="default: lightprobe")


_PRETRAIN_SETTINGS = {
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


def pretrain(parser: ArgumentParser) -> None:
    """Train an LSTM language model, word2vec or fastText on plain text."""
    parser.set_defaults(run="pretrain:pretrain")
    parser.argument_default = SUPPRESS  # The defaults depend on the kind.
    kinds = ["lstm", "word2vec", "fasttext"]
    parser.add_argument("kind", nargs="?", choices=kinds, default="lstm", help="default: lstm")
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
    for name, text in _PRETRAIN_SETTINGS.items():
        flag = f"--{name.replace('_', '-')}"
        defaults = [getattr(kind, name, None) for kind in (LstmSettings, SkipGramSettings)]
        group = vectors if defaults[0] is None else lstm if defaults[1] is None else parser
        default, *other = dict.fromkeys(value for value in defaults if value is not None)
        if isinstance(default, bool):
            group.add_argument(flag, action="store_true", help=text)
        else:
            shown = f"{default} for lstm, else {other[0]}" if other else default
            group.add_argument(flag, type=type(default), help=f"{text} (default: {shown})")


def convert(parser: ArgumentParser) -> None:
    """Convert a pickled LSTM or pickled gensim vectors to files that are safe to load."""
    parser.set_defaults(run="pretrain:convert")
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


COMMANDS = (
    probe,
    check,
    train,
    report,
    compare,
    predict,
    answer,
    extract,
    cache,
    dashboard,
    pretrain,
    convert,
)
