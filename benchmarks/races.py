"""Each job, done by lightprobe's DataModules and Trainer and by its baselines."""

import os
import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import baselines
import numpy as np
import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import datamodules
import probes
from backbones import HuggingFaceBackbone
from backbones.lightning_setup import quiet_trainer
from datamodules.treebanks.loading import Treebank

MODEL = "distilbert/distilgpt2"
LAYERS, WIDTH = 6, 768
SENTENCES = 1000
HELD_OUT = 200
SUBSTRING_TOKENS = 3000

Side = Callable[[], Any]
"""Does the whole job, and returns its answer as numbers."""


@dataclass
class Race:
    ours: Side
    rivals: dict[str, Side]
    operations: float
    """The floating-point operations of the matrix products that the job cannot do without."""
    tolerance: float
    """The most by which two answers may differ."""


class Settle(Callback):
    """Cut the rate to a tenth before each of the last two epochs. The first keeps its rate.

    Near its minimum, an absolute error keeps the weights jittering at a constant rate. Rounding
    alone then moves the last dev loss as far as a wrong formula does.
    """

    def on_train_epoch_start(self, trainer: Any, probe: Any) -> None:
        if trainer.current_epoch >= max(trainer.max_epochs - 2, 1):
            for group in trainer.optimizers[0].param_groups:
                group["lr"] /= 10


class Races:
    def __init__(self, device: torch.device, ranker_batch: int) -> None:
        self.device, self.ranker_batch = device, ranker_batch
        self.trainer = partial(quiet_trainer, device)

    @cached_property
    def treebank(self) -> Treebank:
        """A seeded sample of each split of EWT."""
        whole, random = datamodules.load_treebank("en_ewt"), np.random.default_rng(0)
        sizes = {"train": SENTENCES, "dev": HELD_OUT, "test": HELD_OUT}
        splits = {
            split: [part[n] for n in random.choice(len(part), sizes[split], replace=False)]
            for split, part in whole.splits.items()
        }
        return replace(whole, splits=splits)

    def extraction(self) -> Race:
        """Each side loads the model. To the baselines a word begins with its space: so to ours."""
        sentences = self.treebank.splits["train"]
        spaced = [
            replace(s, words=words, tokens=tuple((word, 1, False) for word in words))
            for s in sentences
            for words in [tuple(f" {word}" for word in s.words)]
        ]
        splits = {"train": spaced[:-2], "dev": spaced[-2:-1], "test": spaced[-1:]}

        def ours() -> Tensor:
            backbone = HuggingFaceBackbone(MODEL, start_token=False)
            with tempfile.TemporaryDirectory() as cache:  # noqa: SIM117
                with patch.dict(os.environ, LIGHTPROBE_CACHE=cache):
                    treebank = replace(self.treebank, splits=splits)
                    data = self._tagging(treebank, backbone, spacing="treebank")
                    return torch.cat(
                        [examples.vectors.matrices[0][:].cpu() for examples in data.splits.values()]
                    )

        words = [sentence.words for sentence in sentences]
        tokens = AutoTokenizer.from_pretrained(MODEL)(
            [f" {' '.join(sentence)}" for sentence in words]
        )
        rivals = {
            "one at a time": partial(baselines.one_at_a_time, MODEL, words, self.device),
            "transformer-ranker": partial(
                baselines.ranker, MODEL, words, self.device, self.ranker_batch
            ),
        }
        return Race(ours, rivals, 24 * LAYERS * WIDTH**2 * sum(map(len, tokens.input_ids)), 0.01)

    def ranker_trial(self, batch_size: int) -> Side:
        words = [sentence.words for sentence in self.treebank.splits["dev"][:128]]
        return partial(baselines.ranker, MODEL, words, self.device, batch_size)

    def bank(self, epochs: int = 8) -> Race:
        """The answers are each probe's last dev loss."""
        data = self._tagging(
            self.treebank, self._sources(range(LAYERS + 1)), controls=["word_type"]
        )
        members = [(source, labels) for source in range(LAYERS + 1) for labels in (0, 1)]
        network = partial(probes.feed_forward, [WIDTH, len(data.classes)])
        cached = {member: self._tagged(data, *member) for member in members}

        def ours() -> list[float]:
            bank = probes.ClassifierProbe([probes.Member(network(), *member) for member in members])
            self.trainer(max_epochs=epochs).fit(bank, datamodule=data)
            return list(bank.dev_losses.values())

        def ordinary() -> list[float]:
            taggers = [baselines.Tagger(network(), len(data.classes)) for _ in members]
            for tagger, member in zip(taggers, members, strict=True):
                train, dev, _ = self._loaders(data, cached[member], tagger, epochs)
                self.trainer(max_epochs=epochs).fit(tagger, train, dev)
            return [float(tagger.dev_losses[-1]) for tagger in taggers]

        weights = len(members) * WIDTH * len(data.classes)
        return Race(ours, {"14 ordinary fits": ordinary}, _fitting(data, weights, epochs), 0.001)

    def distance(self, rank: int, epochs: int) -> Race:
        """The answers are the last dev loss and the test UUAS."""
        data = datamodules.TreeDataModule(self.treebank, self._sources([3]), **self._options)
        data.setup()
        cached = {
            split: [
                (batch["features"][0].cpu(), batch["distances"][0][0], ~batch["punctuation"])
                for batch in map(examples.batch, np.arange(len(examples))[:, None])
            ]
            for split, examples in data.splits.items()
        }

        def ours() -> list[float]:
            probe = probes.DistanceProbe(probes.projection(WIDTH, rank))
            trainer = self.trainer(callbacks=[Settle()], max_epochs=epochs)
            trainer.fit(probe, datamodule=data)
            trainer.test(probe, datamodule=data, verbose=False)
            return [np.log(probe.dev_losses[0]), probe.scores[0]["uuas"]]

        def textbook() -> list[float]:
            probe = baselines.TextbookDistance(probes.projection(WIDTH, rank))
            train, dev, test = self._loaders(data, cached, probe, epochs)
            trainer = self.trainer(max_epochs=epochs, callbacks=[Settle()])
            trainer.fit(probe, train, dev)
            loss = float(trainer.callback_metrics["dev_loss"])
            trainer.test(probe, test, verbose=False)
            return [np.log(loss), probe.right / probe.edges]

        return Race(ours, {"textbook": textbook}, _fitting(data, WIDTH * rank, epochs), 0.01)

    def every_step(self, epochs: int = 3) -> Race:
        """The answers are the test loss after each step."""
        data = self._tagging(self.treebank, self._sources([LAYERS]))
        network = partial(probes.feed_forward, [WIDTH, len(data.classes)])
        cached = self._tagged(data, 0, 0)

        def ours() -> list[float]:
            recorder = probes.DibsRecorder(every_step=True)
            trainer = self.trainer(callbacks=[recorder], max_epochs=epochs, limit_val_batches=0)
            trainer.fit(probes.ClassifierProbe(network()), datamodule=data)
            return list(recorder.losses[0].values())

        def validation_loop() -> list[float]:
            tagger = baselines.LossOnlyTagger(network(), len(data.classes))
            train, _, test = self._loaders(data, cached, tagger, epochs)
            self.trainer(max_epochs=epochs, val_check_interval=1).fit(tagger, train, test)
            return [*map(float, tagger.dev_losses)]

        words = 2 * data.counts["train_words"]
        words += len(data.train_dataloader()) * data.counts["test_words"]
        operations = 2 * WIDTH * len(data.classes) * words * epochs
        return Race(ours, {"validation loop": validation_loop}, operations, 0.001)

    def pairs(self, hidden: int = 2096) -> Race:
        """The answers are each pair's logit. lightprobe's side also scores them."""
        bert = HuggingFaceBackbone("google-bert/bert-base-cased")
        lexicon = datamodules.Lexicon.of_subwords(bert, limit=SUBSTRING_TOKENS)
        fold = datamodules.make_folds(lexicon.surfaces, 7)[0]
        data = datamodules.SubstringDataModule(lexicon, fold, **self._options)
        network, test = probes.feed_forward([data.dim, hidden, hidden, 1]), data.splits["test"]
        vectors = test.vectors.gather(np.arange(len(lexicon.tokens)))[0]
        rival = deepcopy(network).to(self.device)

        def ours() -> Tensor:
            probe = probes.BinaryProbe(network)
            self.trainer().test(probe, datamodule=data, verbose=False)
            return probe.predictions[0]["logit"]

        joined = partial(baselines.each_joined_pair, rival, vectors, torch.from_numpy(test.rows))
        return Race(ours, {"each joined pair": joined}, 2 * hidden**2 * len(test), 0.001)

    @property
    def _options(self) -> dict[str, Any]:
        return {"min_steps": 1, "accelerator": self.device.type}

    def _sources(self, layers: Any) -> list[datamodules.Source]:
        backbone = HuggingFaceBackbone(MODEL)
        return [datamodules.Source(backbone, layer) for layer in layers]

    def _tagging(self, treebank: Treebank, sources: Any, **options: Any) -> Any:
        data = datamodules.TaggingDataModule(treebank, sources, **options, **self._options)
        data.setup()
        return data

    def _tagged(self, data: Any, source: int, labels: int) -> dict[str, list[Any]]:
        """By split, each sentence's vectors and tags: standardised already, and in memory."""
        cached = {}
        for split, examples in data.splits.items():
            whole, sizes = examples.batch(np.arange(len(examples))), examples.lengths.tolist()
            columns = whole["features"][source].cpu().clone(), whole["labels"][labels]
            cached[split] = list(zip(*(column.split(sizes) for column in columns), strict=True))
        return cached

    def _loaders(self, data: Any, cached: Any, probe: nn.Module, epochs: int) -> list[DataLoader]:
        order = data.train_dataloader()
        batches = baselines.Epochs([[ids.tolist() for ids in order.epoch()] for _ in range(epochs)])
        load = partial(DataLoader, collate_fn=probe.collate)
        return [load(cached["train"], batch_sampler=batches)] + [
            load(cached[split], batch_size=data.batch_size) for split in ("dev", "test")
        ]


def _fitting(data: Any, weights: int, epochs: int) -> float:
    """A training word takes two products, for the output and the gradient, and a dev word one."""
    return 2 * weights * epochs * (2 * data.counts["train_words"] + data.counts["dev_words"])
