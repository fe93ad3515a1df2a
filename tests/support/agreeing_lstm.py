"""An LSTM whose nouns show a number and a colour alike. Its verbs agree with the number alone."""

import numpy as np
import pandas as pd
import torch

NOUNS, WIDTH = 400, 16
NUMBER, COLOUR = 0, 1
"""The coordinates of an embedding that hold them."""


def write_lstm_and_table(folder, seed=0, rows=600):
    """`model.pt`, `vocab.txt` and `rows.csv`, whose texts are a noun, its verb and another noun."""
    random = np.random.default_rng(seed)
    words = [*(f"n{n}" for n in range(NOUNS)), "is", "are", "<unk>", "<eos>"]
    signs = random.choice([-1, 1], (NOUNS, 2))
    embeddings = 0.5 * random.normal(size=(len(words), WIDTH))
    embeddings[:, [NUMBER, COLOUR]] *= 0.2
    embeddings[:NOUNS, [NUMBER, COLOUR]] += signs

    # With its input and output gates open and no memory, the layer only squashes its input.
    inputs = np.zeros((4, WIDTH, WIDTH))
    inputs[2] = np.diag(np.arange(WIDTH) != COLOUR)
    decoder = random.normal(size=(len(words), WIDTH))  # So that any other edit has some effect.
    decoder[:, NUMBER], decoder[NOUNS : NOUNS + 2, NUMBER] = 0, [-6, 6]
    weights = {
        "encoder.weight": embeddings,
        "rnn.weight_ih_l0": inputs.reshape(-1, WIDTH),
        "rnn.weight_hh_l0": np.zeros((4 * WIDTH, WIDTH)),
        "rnn.bias_ih_l0": np.repeat([9, -9, 0, 9], WIDTH),
        "rnn.bias_hh_l0": np.zeros(4 * WIDTH),
        "decoder.weight": decoder,
        "decoder.bias": 4 * np.isin(words, ["is", "are"]),
    }
    torch.save(
        {k: torch.tensor(weight).float() for k, weight in weights.items()}, folder / "model.pt"
    )
    (folder / "vocab.txt").write_text("\n".join(words))
    table = [
        {
            "text": f"n{first} {'are' if signs[first, NUMBER] > 0 else 'is'} n{last}",
            "number": "plural" if signs[last, NUMBER] > 0 else "singular",
            "colour": "red" if signs[last, COLOUR] > 0 else "blue",
            "size": embeddings[last, NUMBER],
            "hue": embeddings[last, COLOUR],
        }
        for first, last in random.integers(NOUNS, size=(rows, 2))
    ]
    pd.DataFrame(table).to_csv(folder / "rows.csv", index=False)


def config_for(folder, label="number"):
    classes = {"number": ("singular", "plural"), "colour": ("blue", "red")}[label]
    return {
        "task": "label",
        "data": {"train": str(folder / "rows.csv"), "label_column": label},
        "backbone": {"kind": "lstm", "name": str(folder), "layer": 0, "pooling": "last"},
        "probe": {"solver": "means"},
        "scores": [],
        "text_only": False,
        "interventions": ["erase", "steer"],
        "steer": {"answers": dict(zip(classes, (" is", " are"), strict=True))},
        "wandb": {"mode": "disabled"},
    }
