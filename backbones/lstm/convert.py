"""Turning a whole pickled `model.RNNModel` into a state dict, without running any of it."""

import pickle
import tarfile
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from backbones.errors import writing_to
from backbones.lstm.weights import (
    VOCAB_FILE,
    WEIGHTS_FILE,
    check_empty,
    check_layout,
    find_vocab,
    read_vocabulary,
    write_weights,
)
from lightprobe_core.downloads import fetch
from lightprobe_core.errors import UserError
from lightprobe_core.storage import atomic_write, cache_folder

GULORDAVA_URL = "https://dl.fbaipublicfiles.com/colorless-green-rnns"
GULORDAVA_MODEL = "hidden650_batch128_dropout0.2_lr20.0.pt"

# All that a pickle may name, besides storages. Modules become inert bags of attributes.
ALLOWED: dict[str, Any] = {
    "model.RNNModel": SimpleNamespace,
    "torch.nn.modules.dropout.Dropout": SimpleNamespace,
    "torch.nn.modules.linear.Linear": SimpleNamespace,
    "torch.nn.modules.rnn.LSTM": SimpleNamespace,
    "torch.nn.modules.sparse.Embedding": SimpleNamespace,
    "torch.nn.backends.thnn._get_thnn_function_backend": SimpleNamespace,
    "torch.nn.parameter.Parameter": nn.Parameter,
    "torch.autograd.variable.Variable": nn.Parameter,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch.Size": torch.Size,
    "collections.OrderedDict": OrderedDict,
    "__builtin__.set": set,
    "builtins.set": set,
}


def gulordava_folder() -> Path:
    """Where `backbone.name: gulordava` looks."""
    return cache_folder() / "models" / "gulordava"


def fetch_gulordava(vocab: str | None) -> tuple[Path, str]:
    """The published English model and, unless one is given, its vocabulary."""
    model_url = f"{GULORDAVA_URL}/best-models/English/{GULORDAVA_MODEL}"
    vocab_url = f"{GULORDAVA_URL}/training-data/English/{VOCAB_FILE}"
    model = fetch(f"models/gulordava/{GULORDAVA_MODEL}", model_url, sha256=None)
    return model, vocab or str(fetch(f"corpus/gulordava/{VOCAB_FILE}", vocab_url, sha256=None))


def convert_lstm(source: Path, vocab: str | None, out: Path) -> None:
    """Write the weights of the pickled model in `source`, and its vocabulary, to a new folder."""
    if not source.is_file():
        raise UserError(f"{source} is not a file.")
    check_empty(out)
    weights = _unpickle_weights(source)
    check_layout(weights, source)
    vocabulary = read_vocabulary(find_vocab(source, vocab, option="--vocab"), weights)
    with writing_to(out), atomic_write(out) as folder:
        vocabulary.write(folder / VOCAB_FILE)
        write_weights(weights, folder / WEIGHTS_FILE)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (full_name := f"{module}.{name}") not in ALLOWED:
            raise pickle.UnpicklingError(f"it uses {full_name}, which is not on the allow-list")
        return ALLOWED[full_name]


def _unpickle_weights(source: Path) -> dict[str, Tensor]:
    restricted = ModuleType("restricted_pickle")
    vars(restricted).update(
        Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    try:
        if _bypasses_unpickler(source):
            raise TypeError("it is a TorchScript or tar archive, not a pickled RNNModel")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Old files compare their classes' source with ours.
            model = torch.load(source, "cpu", pickle_module=restricted, weights_only=False)
        if not isinstance(model, SimpleNamespace):
            raise TypeError("it holds no whole model, and a state dict needs no converting")
        return dict(_parameters(model))
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"Cannot convert {source}: {str(error) or repr(error)}.") from None


def _bypasses_unpickler(source: Path) -> bool:
    """Whether `torch.load` would hand the file to a loader that knows no allow-list."""
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            return any(name.endswith("constants.pkl") for name in archive.namelist())
    return tarfile.is_tarfile(source)


def _parameters(module: SimpleNamespace, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield prefix + name, parameter.detach().clone()
    for name, child in module._modules.items():
        yield from _parameters(child, f"{prefix}{name}.")
