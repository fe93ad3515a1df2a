"""A sweep over layers without lightprobe. Each prints every layer's mean test AUROC, as JSON.

python benchmarks/table_rivals.py script|lmprobe TABLE MODEL

The table has `text` and `label`, and for each fold a column `fold0`, `fold1`, ... of splits.
"""

import json
import sys
from collections.abc import Iterator
from statistics import median_high

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from transformers import AutoModel, AutoTokenizer

BATCH = 64
PENALTIES = [10 ** (1 - step / 2) for step in range(10)]


@torch.inference_mode()
def last_tokens(texts: list[str], name: str) -> np.ndarray:
    """[layers, texts, dim], from batches in order of length."""
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    model = AutoModel.from_pretrained(name, dtype=torch.float32)
    texts = [tokenizer.bos_token + text for text in texts]
    order, parts = np.argsort([len(ids) for ids in tokenizer(texts).input_ids]), []
    for start in range(0, len(texts), BATCH):
        chosen = [texts[index] for index in order[start : start + BATCH]]
        batch = tokenizer(chosen, padding=True, return_tensors="pt")
        states = model(**batch, output_hidden_states=True, use_cache=False).hidden_states
        last = torch.arange(len(chosen)), batch.attention_mask.sum(1) - 1
        parts.append(torch.stack([state[last] for state in states]))
    return torch.cat(parts, 1).numpy()[:, order.argsort()]


def folds_of(table: pd.DataFrame) -> Iterator[list[np.ndarray]]:
    """Which rows are in train, dev and test."""
    for _, splits in table.filter(like="fold").items():
        yield [(splits == split).to_numpy() for split in ("train", "dev", "test")]


def regression(penalty: float, rows: int) -> LogisticRegression:
    return LogisticRegression(C=1 / (penalty * rows), max_iter=5000)


def script(table: pd.DataFrame, name: str) -> np.ndarray:
    """In each fold, dev loss chooses a layer's penalty. The best layer is fitted to all rows."""
    layers, labels = last_tokens(list(table.text), name), table.label.to_numpy()

    def searched(layer: np.ndarray, *splits: np.ndarray) -> tuple[float, float]:
        vectors, (train, dev, test) = (
            StandardScaler().fit(layer[splits[0]]).transform(layer),
            splits,
        )
        found = []
        for penalty in PENALTIES:
            model = regression(penalty, train.sum()).fit(vectors[train], labels[train])
            said = model.predict_proba(vectors)[:, 1]
            found.append((log_loss(labels[dev], said[dev]), said[test], penalty))
        _, said, penalty = min(found, key=lambda fit: fit[0])
        return roc_auc_score(labels[test], said), penalty

    found = np.array([[searched(layer, *fold) for fold in folds_of(table)] for layer in layers])
    aurocs = found[..., 0].mean(1)
    final = regression(median_high(found[aurocs.argmax(), :, 1]), len(labels))
    make_pipeline(StandardScaler(), final).fit(layers[aurocs.argmax()], labels)
    return aurocs


def lmprobe(table: pd.DataFrame, name: str) -> np.ndarray:
    """It tries one penalty, and so has no use for the dev rows."""
    from lmprobe import Probe

    def swept(train: pd.DataFrame, test: pd.DataFrame) -> list[float]:
        texts = (list(train.text[train.label == label]) for label in (1, 0))
        sweep = Probe.sweep_layers(name, *texts, batch_size=BATCH, device="cpu", dtype="float32")
        # Asked one by one, each layer's probe would run the model again.
        said = sweep.predict_proba(list(test.text))
        return [roc_auc_score(test.label, said[layer][:, 1]) for layer in sorted(said)]

    return np.mean([swept(table[train], table[test]) for train, _, test in folds_of(table)], 0)


if __name__ == "__main__":
    side, path, model = sys.argv[1:]
    # numpy's and scipy's pools of threads can slow scikit-learn tenfold. torch keeps its own.
    threadpool_limits(1, user_api="blas")
    sweep = {"script": script, "lmprobe": lmprobe}[side]
    print(json.dumps(sweep(pd.read_csv(path), model).tolist()))
