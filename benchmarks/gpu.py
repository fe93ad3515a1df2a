"""Extraction, loading and probes on one GPU, in ten minutes, with no network and no data.

python benchmarks/gpu.py --out gpu.json
python benchmarks/gpu.py --out gpu.json --tiny

The model has the shape of Llama-8B and random weights, and needs a card of 40 GB and 20 GB of
temporary disk. `--tiny` runs the same code on a small model, on a CPU if there is no GPU. The file
is written again after each part, so a run that is cut short keeps what it has measured.

On an H100, the targets for extraction are 55% of the card's product rate, and 1.5 times the speed
of batched transformers.
"""

import argparse
import json
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import baselines
import numpy as np
import solvers
import tokenizers
import torch
import transformers
from solver_cases import Arrays
from timing import timed
from torch import Tensor
from torch.utils.data import DataLoader

import probes
from backbones import HuggingFaceBackbone, LoadedBackbone, Text
from backbones.devices import choose_device, return_memory
from backbones.lightning_setup import quiet_trainer
from datamodules.vectors.cache import cached_vectors
from datamodules.vectors.spans import PooledTexts
from lightprobe_core.process import variables_set
from lightprobe_core.progress import console
from lightprobe_core.storage import atomic_write

Figures = dict[str, Any]

PLAIN_BATCHES = (16, 32, 64, 128)
CHECKED_TEXTS = 8
ROUNDINGS = 8
"""The error may be this many steps of bfloat16, or else twice that of batched transformers."""
BANK_TOLERANCE = 0.001
CLASSES = 10


@dataclass(frozen=True)
class Sizes:
    width: int = 4096
    mlp: int = 14336
    blocks: int = 32
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    texts: int = 1000
    words: int = 300
    """In the average text."""
    product: int = 8192
    rows: int = 10000
    """That the probes train on."""
    bank_layers: int = 8
    exact_layers: int = 2
    turns: int = 3


TINY = Sizes(64, 128, 4, 4, 2, 200, 40, 48, 256, 240, 2, 2, 1)


class Benchmark:
    """Each public method is a part, which returns its figures. `agrees` compares the answers."""

    def __init__(self, sizes: Sizes, device: torch.device, folder: Path) -> None:
        self.sizes, self.device, self.folder = sizes, device, folder
        self.random = np.random.default_rng(0)

    def product_rate(self) -> Figures:
        return {"dtype": "bfloat16", "tflops": self._rate / 1e12}

    def extraction(self) -> Figures:
        """Texts with nothing in common."""
        words = self.sizes.words
        return self._extract([self._words(words // 3, 5 * words // 3) for _ in self._each_text])

    def shared_opening(self) -> Figures:
        """Two thirds of the average text are the same in all, as a system prompt is."""
        words = self.sizes.words
        opening = self._words(2 * words // 3, 2 * words // 3)
        return self._extract(
            [opening + self._words(words // 6, words // 2) for _ in self._each_text]
        )

    def loading(self) -> Figures:
        """From files to the first vectors of the middle layer, and then of the top one."""
        folder, middle = self.folder / "model", self.sizes.blocks // 2
        texts = [Text.from_words(self._words(self.sizes.words, self.sizes.words))]
        expected = self._plain([texts[0].string], batch_size=1)
        self._model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        del self._model
        figures: Figures = {"agrees": True}
        for name, layer in {"middle_layer": middle, "top_layer": self.sizes.blocks}.items():
            backbone = HuggingFaceBackbone(str(folder), dtype="auto")
            _ = backbone.fingerprint  # It reads the files, for both layers.
            seconds, peak, [found] = self._measure(
                partial(list, backbone.encode(texts, [layer], self.device))
            )
            error = relative_error(found.vectors[layer].float().mean(0).cpu(), expected[layer, 0])
            figures[name] = {"seconds": seconds, "peak_gb": peak, "error": error}
            figures[name]["identity_seconds"] = timed(partial(getattr, backbone, "identity"))[0]
            figures["agrees"] &= error <= ROUNDINGS * torch.finfo(torch.bfloat16).eps
            backbone.release()
        if self.device.type == "cuda":
            figures["gb_after_release"] = torch.cuda.memory_allocated(self.device) / 1e9
        return figures

    def bank(self, epochs: int = 2) -> Figures:
        """A probe for each layer in one fit, beside an ordinary Lightning fit for each."""
        data = self._probe_data(self.sizes.bank_layers, CLASSES)
        layers, trainer = range(self.sizes.bank_layers), partial(quiet_trainer, self.device)
        network = partial(probes.feed_forward, [self.sizes.width, CLASSES])
        order = data.train_dataloader()
        batches = [[ids.tolist() for ids in order.epoch()] for _ in range(epochs)]

        def examples(split: str, layer: int) -> Any:
            vectors = torch.from_numpy(data.standardised(split, layer))
            labels = torch.from_numpy(data.labels[split])
            return list(zip(vectors.split(1), labels.split(1), strict=True))

        held = [(examples("train", layer), examples("dev", layer)) for layer in layers]

        def ours() -> list[float]:
            bank = probes.ClassifierProbe([probes.Member(network(), layer) for layer in layers])
            trainer(max_epochs=epochs).fit(bank, datamodule=data)
            return list(bank.dev_losses.values())

        def ordinary(train: Any, dev: Any) -> float:
            probe = baselines.Tagger(network(), CLASSES)
            load = partial(DataLoader, collate_fn=probe.collate)
            loaders = (
                load(train, batch_sampler=baselines.Epochs(batches)),
                load(dev, batch_size=256),
            )
            trainer(max_epochs=epochs).fit(probe, *loaders)
            return float(probe.dev_losses[-1])

        ours()  # Imports and kernels, for both sides.
        seconds, peak, losses = self._measure(ours)
        rival, others = timed(lambda: [ordinary(*splits) for splits in held])
        gap = float(np.abs(np.subtract(losses, others)).max())
        figures = {"seconds": seconds, "ordinary_seconds": rival, "speed_up": rival / seconds}
        return figures | {"peak_gb": peak, "dev_loss_gap": gap, "agrees": gap <= BANK_TOLERANCE}

    def exact(self) -> Figures:
        """The search for a penalty, beside a loop of scikit-learn's on the CPU."""
        data, penalties = self._probe_data(self.sizes.exact_layers, 2), solvers.half_decades(0, 6)
        layers = range(self.sizes.exact_layers)
        seconds, peak, answers = self._measure(partial(solvers.ours, data, penalties))
        rival, others = timed(lambda: [solvers.loop(data, n, penalties) for n in layers])
        gaps = [solvers.gaps(data, n, answers[n], others[n]) for n in layers]
        objective, dev = np.abs(gaps).max(0).tolist()
        return {
            "seconds": seconds,
            "scikit_learn_seconds": rival,
            "speed_up": rival / seconds,
            "peak_gb": peak,
            "objective_gap": objective,
            "dev_loss_gap": dev,
            "agrees": objective <= solvers.OBJECTIVE_TOLERANCE and dev <= solvers.DEV_TOLERANCE,
        }

    def _extract(self, words: Sequence[list[str]]) -> Figures:
        """Each text's mean at every layer. Ours goes through an empty cache, on disk."""
        texts, strings = [*map(Text.from_words, words)], [*map(" ".join, words)]
        backbone = LoadedBackbone(self._model, self._tokenizer, dtype="auto")
        layers = range(self.sizes.blocks + 1)

        def ours(count: int) -> Tensor:
            spans = [(n, 0, len(words[n])) for n in range(count)]
            cache = tempfile.TemporaryDirectory(dir=self.folder)
            with cache, variables_set({"LIGHTPROBE_CACHE": cache.name}):
                pooled = PooledTexts(texts[:count], spans, "mean")
                found = cached_vectors(backbone, pooled, layers, self.device)
                return torch.stack([found.matrices[layer][:] for layer in layers])

        ours(CHECKED_TEXTS)  # The model's fingerprint and identity, which are taken once.
        batch_size = self._best_batch(strings)
        sides = {
            "lightprobe": partial(ours, len(texts)),
            "transformers": partial(self._plain, strings, batch_size),
        }
        turns = [
            {name: self._measure(side) for name, side in sides.items()}
            for _ in range(self.sizes.turns)
        ]
        alone = self._plain(strings[:CHECKED_TEXTS], batch_size=1)
        tokens = sum(map(len, words)) + len(words)
        weights = sum(part.numel() for part in self._model.layers.parameters() if part.ndim == 2)
        figures: Figures = {"tokens": tokens, "transformers_batch": batch_size}
        for name in sides:
            seconds, peaks, vectors = zip(*(turn[name] for turn in turns), strict=True)
            figures[name] = {
                "seconds": seconds,
                "tokens_per_second": tokens / median(seconds),
                # A shared opening counts for every text, so this can pass 1.
                "of_product_rate": 2 * weights * tokens / median(seconds) / self._rate,
                "peak_gb": peaks[-1],
                "error": relative_error(vectors[-1][:, :CHECKED_TEXTS], alone),
            }
        found, rival = figures["lightprobe"], figures["transformers"]
        allowed = max(2 * rival["error"], ROUNDINGS * torch.finfo(torch.bfloat16).eps)
        speed_up = found["tokens_per_second"] / rival["tokens_per_second"]
        return figures | {"speed_up": speed_up, "agrees": found["error"] <= allowed}

    def _plain(self, strings: Sequence[str], batch_size: int) -> Tensor:
        return baselines.batched_means(self._model, self._tokenizer, strings, batch_size)

    def _best_batch(self, strings: Sequence[str]) -> int:
        """The fastest that fits, on enough texts for their sorting to help."""
        seconds = {}
        for size in PLAIN_BATCHES:
            try:
                seconds[size] = timed(partial(self._plain, strings[:512], size))[0]
            except torch.OutOfMemoryError:
                break
        return min(seconds, key=seconds.__getitem__)

    def _measure(self, work: Callable[[], Any]) -> tuple[float, float | None, Any]:
        """Seconds, the GPU's peak memory in GB with any model that it holds, and the answer."""
        if self.device.type != "cuda":
            seconds, answer = timed(work)
            return seconds, None, answer
        return_memory()
        torch.cuda.reset_peak_memory_stats(self.device)
        seconds, answer = timed(work)
        return seconds, torch.cuda.max_memory_allocated(self.device) / 1e9, answer

    def _probe_data(self, layers: int, classes: int) -> Arrays:
        """Vectors with a falling spectrum, whose classes a linear probe can partly tell apart."""
        width, rows = self.sizes.width, self.sizes.rows
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        mixing = draw(width, width) / torch.arange(1, width + 1).sqrt()[:, None]
        centres, vectors, labels = draw(classes, width) / width**0.5, {}, {}
        for split, count in {"train": rows, "dev": rows // 4, "test": rows // 4}.items():
            labels[split] = self.random.integers(classes, size=count)
            vectors[split] = (draw(layers, count, width) + 2 * centres[labels[split]]) @ mixing
        return Arrays(vectors, labels, self.device.type)

    def _words(self, least: int, most: int) -> list[str]:
        count = self.random.integers(least, most + 1)
        return [f"w{id_}" for id_ in self.random.integers(2, self.sizes.vocabulary, count)]

    @property
    def _each_text(self) -> range:
        return range(self.sizes.texts)

    @cached_property
    def _rate(self) -> float:
        """Operations a second, over enough products for the card's clock to settle."""
        size, count = self.sizes.product, self.sizes.product // 32
        left, right = torch.randn(2, size, size, device=self.device).bfloat16()
        product = torch.empty_like(left)

        def multiply() -> None:
            for _ in range(count):
                torch.mm(left, right.T, out=product)

        return 2 * size**3 * count / min(timed(multiply)[0] for _ in range(3))

    @cached_property
    def _model(self) -> Any:
        sizes = self.sizes
        config = transformers.AutoConfig.for_model(
            "llama",
            hidden_size=sizes.width,
            intermediate_size=sizes.mlp,
            num_hidden_layers=sizes.blocks,
            num_attention_heads=sizes.heads,
            num_key_value_heads=sizes.key_heads,
            vocab_size=sizes.vocabulary,
            max_position_embeddings=8192,
        )
        torch.manual_seed(0)
        with self.device:
            return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()

    @cached_property
    def _tokenizer(self) -> Any:
        """Each word is a token, and `<s>` starts a text."""
        vocabulary = {f"w{id_}": id_ for id_ in range(2, self.sizes.vocabulary)}
        words = tokenizers.models.WordLevel({"<unk>": 0, "<s>": 1} | vocabulary, unk_token="<unk>")
        backend = tokenizers.Tokenizer(words)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
        special = {"bos_token": "<s>", "unk_token": "<unk>", "pad_token": "<unk>"}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


PARTS = ("product_rate", "extraction", "shared_opening", "bank", "exact", "loading")


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The most by which a vector [..., dim] is off, as a share of its length."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--tiny", action="store_true", help="a small model, on any device")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("torch sees no CUDA GPU. On a CPU, pass --tiny.")
    console.quiet = True
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    device, sizes = choose_device(), TINY if args.tiny else Sizes()
    report: Figures = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("torch", "transformers", "lightning")},
        "sizes": vars(sizes),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIGHTPROBE_CACHE"] = folder
        benchmark = Benchmark(sizes, device, Path(folder))
        for part in args.parts:
            started = time.monotonic()
            try:
                report[part] = getattr(benchmark, part)()
            except Exception:  # Time on a GPU is scarce, so the other parts still run.
                report[part] = {"agrees": False, "failure": traceback.format_exc()}
            report[part]["part_seconds"] = time.monotonic() - started
            print(part, json.dumps(report[part], indent=2), flush=True)
            with atomic_write(args.out) as written:
                written.write_text(json.dumps(report, indent=2))
    if failed := [part for part in args.parts if not report[part].get("agrees", True)]:
        raise SystemExit(f"These failed, or their answers differ: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
