"""The same jobs as a competent researcher would write them without lightprobe."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from scipy.sparse.csgraph import minimum_spanning_tree
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchmetrics.classification import MulticlassAccuracy
from transformers import AutoModel, AutoTokenizer

Sentences = Sequence[Sequence[str]]


@torch.inference_mode()
def one_at_a_time(name: str, sentences: Sentences, device: torch.device) -> Tensor:
    """[words, dim] from the top layer."""
    tokenizer = AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    model, vectors = AutoModel.from_pretrained(name).to(device), []
    for words in sentences:
        tokens = tokenizer(list(words), is_split_into_words=True, return_tensors="pt").to(device)
        [states] = model(**tokens, use_cache=False).last_hidden_state
        owners = torch.tensor(tokens.word_ids(), device=device)
        sums = states.new_zeros(len(words), states.shape[1]).index_add_(0, owners, states)
        vectors.append((sums / owners.bincount()[:, None]).cpu())
    return torch.cat(vectors)


@torch.inference_mode()
def batched_means(model: Any, tokenizer: Any, texts: Sequence[str], batch_size: int) -> Tensor:
    """[layers, texts, dim], without the start token. Texts of like length share a batch."""
    order, means = sorted(range(len(texts)), key=lambda index: -len(texts[index])), []
    for start in range(0, len(order), batch_size):
        batch = [texts[index] for index in order[start : start + batch_size]]
        tokens = tokenizer(batch, padding=True, return_tensors="pt").to(model.device)
        ids, mask = tokens.input_ids, tokens.attention_mask
        states = model(ids, mask, output_hidden_states=True, use_cache=False).hidden_states
        shares = (mask[:, 1:] / mask[:, 1:].sum(1, keepdim=True))[:, None]
        means.append(torch.stack([shares @ state[:, 1:].float() for state in states]).cpu())
    return torch.cat(means, dim=1)[:, torch.tensor(order).argsort(), 0]


def ranker(name: str, sentences: Sentences, device: torch.device, batch_size: int) -> Tensor:
    from transformer_ranker import Embedder

    embedder = Embedder(name, layer_ids="-1", device=str(device))
    parts = embedder.embed([*map(list, sentences)], batch_size, show_progress=False)
    return torch.cat(parts).squeeze(1)


class Epochs:
    """A batch sampler that replays given batches, so that both sides see the same ones."""

    def __init__(self, epochs: Sequence[list[list[int]]]) -> None:
        self.epochs, self.size = iter(epochs), len(epochs[0])

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[list[int]]:
        yield from next(self.epochs)


class Probe(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


class Tagger(Probe):
    """An example is a sentence's vectors [n, dim] and tags [n]."""

    def __init__(self, network: nn.Module, classes: int) -> None:
        super().__init__(network)
        self.train_accuracy, self.dev_accuracy = (
            MulticlassAccuracy(classes, average="micro") for _ in range(2)
        )
        self.dev_losses: list[Tensor] = []

    @staticmethod
    def collate(examples: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
        return [torch.cat(column) for column in zip(*examples, strict=True)]

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self._step(*batch, self.train_accuracy, "train")

    def validation_step(self, batch: list[Tensor]) -> None:
        self._step(*batch, self.dev_accuracy, "dev")

    def on_validation_end(self) -> None:
        self.dev_losses.append(self.trainer.callback_metrics["dev_loss"])

    def _step(self, vectors: Tensor, tags: Tensor, accuracy: Any, split: str) -> Tensor:
        logits = self.network(vectors)
        loss = nn.functional.cross_entropy(logits, tags) / math.log(2)
        accuracy(logits, tags)
        self.log(f"{split}_loss", loss, batch_size=len(tags))
        self.log(f"{split}_accuracy", accuracy, batch_size=len(tags))
        return loss


class LossOnlyTagger(Tagger):
    def _step(self, vectors: Tensor, tags: Tensor, accuracy: Any, split: str) -> Tensor:
        loss = nn.functional.cross_entropy(self.network(vectors), tags) / math.log(2)
        self.log(f"{split}_loss", loss, batch_size=len(tags))
        return loss


class TextbookDistance(Probe):
    """An example is a sentence's vectors [n, dim], distances [n, n] and content words [n]."""

    right = edges = 0

    @staticmethod
    def collate(examples: Sequence[tuple[Tensor, Tensor, Tensor]]) -> list[Tensor]:
        vectors, distances, content = zip(*examples, strict=True)
        longest = max(map(len, vectors))
        gold = torch.full((len(examples), longest, longest), -1.0)
        for padded, matrix in zip(gold, distances, strict=True):
            padded[: len(matrix), : len(matrix)] = matrix
        return [pad_sequence(list(vectors), True), gold, pad_sequence(list(content), True)]

    def forward(self, vectors: Tensor) -> Tensor:
        points = self.network(vectors)
        return (points.unsqueeze(2) - points.unsqueeze(1)).pow(2).sum(-1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        vectors, gold, _ = batch
        real = gold >= 0
        return (((self(vectors) - gold).abs() * real).sum((1, 2)) / real.sum((1, 2))).mean()

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("dev_loss", self.training_step(batch), batch_size=len(batch[0]))

    def test_step(self, batch: list[Tensor]) -> None:
        vectors, gold, content = batch
        for predicted, true_distances, kept in zip(
            self(vectors).cpu(), gold.cpu(), content.cpu(), strict=True
        ):
            is_edge = true_distances[kept][:, kept].numpy() == 1
            if is_edge.any():
                tree = minimum_spanning_tree(predicted[kept][:, kept].numpy() + 1)
                self.right += is_edge[tree.nonzero()].sum()
                self.edges += is_edge.sum() // 2


@torch.inference_mode()
def each_joined_pair(network: nn.Module, vectors: Tensor, pairs: Tensor) -> Tensor:
    """[pairs]: the logits. vectors: [words, dim]. pairs: [pairs, 2]."""
    return torch.cat([network(vectors[part].flatten(1)) for part in pairs.split(2048)])[:, 0].cpu()
