"""The model's own answer and a text's likelihood, against plain transformers."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score

import lightprobe
from backbones.hf.editor import HuggingFaceEditor
from datamodules.vectors.cache_entries import list_entries
from lightprobe.cli import main
from lightprobe_core.errors import UserError

WORDS = ["the", "cat", "dog", "sat", "on", "a", "mat", "house", "is", "big"]
ASK = {"ask.prompt": "Is {text} about {topic}?", "ask.answers": {"fine": "the cat", "bad": "a"}}


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS, 6)) for _ in range(60)]
    frame = pd.DataFrame({"text": texts, "topic": random.choice(WORDS, 60)})
    frame["label"], frame["split"] = ["fine", "bad"] * 30, np.repeat(["train", "dev", "test"], 20)
    frame["loud"], frame["long"] = random.integers(2, size=(2, 60))
    frame.to_csv("rows.csv", index=False)
    return frame


def run(model, **more):
    settings = {"data.train": "rows.csv", "backbone.name": model, "text_only": False, **ASK}
    return lightprobe.run("table", settings | {"output": "out", "wandb.mode": "disabled"} | more)


@torch.no_grad()
def log_probabilities(model, ids):
    """Of each token after the first."""
    log_p = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return log_p[range(len(ids) - 1), ids[1:]]


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_baselines_are_those_of_plain_transformers(frame, tiny_models, chat_model, is_chat):
    name = chat_model if is_chat else str(tiny_models["gpt2"])
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def answer(row, reply):
        prompt = ASK["ask.prompt"].format(text=row.text, topic=row.topic)
        ids = [tokenizer.bos_token_id, *tokenizer.encode(prompt)]
        if is_chat:
            turns = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        ending = tokenizer.encode(reply if is_chat else f" {reply}")
        return float(log_probabilities(model, ids + ending)[-len(ending) :].sum())

    frame["asked"] = [answer(row, "a") - answer(row, "the cat") for row in frame.itertuples()]
    frame["likelihood"] = [
        float(log_probabilities(model, [tokenizer.bos_token_id, *tokenizer.encode(text)]).mean())
        for text in frame["text"]
    ]
    train, test = (frame[frame["split"] == split] for split in ("train", "test"))
    sign = np.sign(roc_auc_score(train["label"] == "bad", train["likelihood"]) - 0.5)

    # The positive class is the first in the alphabet, so the classes are put in another order.
    best = run(name, **{"data.positive_class": "bad", "backbone.layer": 1}).best
    is_bad, found = test["label"] == "bad", best["baselines"]
    assert found["asked"] == pytest.approx(roc_auc_score(is_bad, test["asked"]))
    assert found["model_likelihood"] == pytest.approx(
        roc_auc_score(is_bad, sign * test["likelihood"])
    )
    lead = best["other_baselines"]["asked"]["difference"]
    assert lead["value"] == pytest.approx(best.score - found["asked"])


def test_the_model_is_asked_once_for_all_layers_and_banks(frame, tiny_models, monkeypatch):
    asked, run_queries = [], HuggingFaceEditor.run

    def counting(editor, queries, edits):
        asked.extend(query.ids.tobytes() + query.targets.tobytes() for query in queries)
        return run_queries(editor, queries, edits)

    monkeypatch.setattr(HuggingFaceEditor, "run", counting)
    done = run(str(tiny_models["bert"]), **{"grid.seed": [0, 1]})
    assert len(done.results) > 2
    assert len(asked) == len(set(asked)) >= len(frame)
    # A masked model gives no text a likelihood.
    assert {name for cell in done.results for name in cell.other_baselines} == {"asked"}

    kept = [entry for entry in list_entries() if entry.data == "asked"]
    assert {entry.backbone for entry in kept} == {str(tiny_models["bert"])}
    assert main(["cache", "prune", "--backbone", kept[0].backbone]) == 0
    assert not any(entry.folder.exists() for entry in kept)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"ask.answers": {}}, "go together"),
        ({"ask.answers": {"1": "Yes", "0": "No"}}, "is for the classes"),
        ({"ask.answers": {"fine": "a", "bad": " a"}}, "as the same"),
        ({"ask.prompt": "Is {statement} true?"}, "ask.prompt: .* no column named 'statement'"),
        ({"ask.prompt": "Is {text} {label}?"}, "ask.prompt would show the model the label"),
        ({"data.label_column": ["loud", "long"]}, "ask.prompt needs one label"),
    ],
)
def test_what_cannot_be_asked_is_refused(frame, tiny_models, more, message):
    with pytest.raises(UserError, match=message):
        run(str(tiny_models["gpt2"]), **more)
