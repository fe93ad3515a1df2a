import pandas as pd
import pytest
from chats import chat

import lightprobe

NOUNS = ["cat", "dog", "man", "mat", "sea", "book", "word", "shore", "garden", "number"]
TEXTS = [f"The {noun} {verb}" for noun in NOUNS for verb in ("sat", "is running")]


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """Gives the folder of a new probe of whole texts."""

    def train(keys, chats=False, **given):
        folder = tmp_path_factory.mktemp("run")
        texts = [chat(text) for text in TEXTS] if chats else TEXTS
        table = pd.DataFrame({"text": texts, "label": [0, 1] * len(NOUNS)})
        settings = {"backbone.layer": 2, "data.cross_validate": False, "probe.penalty": 1.0}
        settings |= {"text_only": False, "controls": [], "wandb.mode": "disabled"}
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LIGHTPROBE_CACHE", str(folder / "cache"))
            settings |= keys | {"output": folder / "out"}
            return lightprobe.run("table", settings, table=table, **given).output

    return train


@pytest.fixture(scope="session")
def run(train, chat_model):
    """The folder of a probe of chats, read in windows of 32 tokens."""
    return train({"backbone.name": chat_model, "backbone.window": 32}, chats=True)
