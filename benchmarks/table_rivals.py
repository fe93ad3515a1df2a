"""A sweep over layers without lightprobe. Each prints the test AUROC of the best layer on dev.

python benchmarks/table_rivals.py script|lmprobe TABLE MODEL
"""

import sys

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score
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


def script(table: pd.DataFrame, name: str) -> float:
    train, dev, test = (table.split == split for split in ("train", "dev", "test"))
    found = []
    for layer in last_tokens(list(table.text), name):
        vectors = StandardScaler().fit(layer[train]).transform(layer)
        for penalty in PENALTIES:
            model = LogisticRegression(C=1 / (penalty * train.sum()), max_iter=5000)
            said = model.fit(vectors[train], table.label[train]).predict_proba(vectors)[:, 1]
            found.append((log_loss(table.label[dev], said[dev]), said[test]))
    return roc_auc_score(table.label[test], min(found, key=lambda fit: fit[0])[1])


def lmprobe(table: pd.DataFrame, name: str) -> float:
    from lmprobe import Probe

    train, dev, test = (table[table.split == split] for split in ("train", "dev", "test"))
    texts = (list(train.text[train.label == label]) for label in (1, 0))
    sweep = Probe.sweep_layers(name, *texts, batch_size=BATCH, device="cpu", dtype="float32")
    best = sweep.probes[sweep.best_layer(list(dev.text), list(dev.label))]
    return roc_auc_score(test.label, best.predict_proba(list(test.text))[:, 1])


if __name__ == "__main__":
    side, path, model = sys.argv[1:]
    # numpy's and scipy's pools of threads can slow scikit-learn tenfold. torch keeps its own.
    threadpool_limits(1, user_api="blas")
    print(float({"script": script, "lmprobe": lmprobe}[side](pd.read_csv(path), model)))
