"""`predict` reads what training read, and plain lines."""

import json

import pandas as pd
import pytest
import torch
from format_1 import save_in_format_1
from tiny_models import encode

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from lightprobe.cli import main

NOUNS = ["cat", "dog", "man", "mat", "sea", "book", "word", "shore", "garden", "number"]
FRAME = pd.DataFrame(
    {"text": f"The {noun}, {word}", "second": word, "span": noun, "other": word, "label": label}
    for noun in NOUNS
    for label, word in enumerate(["sat", "is running"])
)


@pytest.fixture
def train(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(frame, *overrides):
        frame.to_csv("own.csv", index=False)
        keys = [f"backbone.name={chat_model}", "backbone.layer=1", "data.train=own.csv"]
        keys += ["text_only=false", "wandb.mode=disabled", "output=out"]
        return lightprobe.run("table", [*keys, *overrides]).probe

    return run


@pytest.fixture
def predict(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["predict", "out", *arguments]) == status
        printed = capsys.readouterr()
        return [*map(json.loads, printed.out.splitlines())] if status == 0 else printed.err

    return run


@pytest.mark.slow
def test_any_table_and_plain_lines_give_the_same_answers(train, predict, tmp_path):
    probe = train(FRAME[["text", "label"]])
    FRAME[["text"]].to_parquet("a.parquet")
    FRAME[["text"]].to_csv("one_column.csv", index=False)
    FRAME[["label", "text"]].to_csv("tabs.txt", index=False, sep="\t")
    FRAME[["text"]].to_json("a.json", orient="records")
    (tmp_path / "lines.txt").write_text("\n".join(FRAME.text))
    expected = predict("own.csv")
    assert [line["text"] for line in expected] == list(FRAME.text)
    for name in ("a.parquet", "one_column.csv", "tabs.txt", "a.json", "lines.txt"):
        assert predict(name) == expected
    chances = torch.tensor([[*line["probabilities"].values()] for line in expected])
    for texts in (FRAME[["text"]], FRAME.text, FRAME.text.to_numpy()):
        torch.testing.assert_close(probe.probabilities(texts), chances, atol=1e-4, rtol=0)

    FRAME[["text", "label"]].set_axis(["prompt", "y"], axis=1).to_csv("other.csv", index=False)
    assert "--text-column" in predict("other.csv", status=2)
    assert predict("other.csv", "--text-column", "prompt") == expected
    assert len(predict("other.csv", "--lines")) == 21


@pytest.mark.slow
def test_a_span_is_given_by_its_text_or_its_offsets(train, predict, tmp_path):
    probe = train(FRAME[["text", "other", "label"]], "data.span_column=other", "probe.penalty=30")
    (tmp_path / "a.tsv").write_text("A cat and a cat\t12\t15\nA cat and a cat\t2\t5\nA cat\tcat\n")
    last, first, alone = (line["probabilities"]["1"] for line in predict("a.tsv"))
    assert first == pytest.approx(alone, abs=1e-4) != last
    found = probe.probabilities(["A cat and a cat"], spans=[(12, 15)])
    assert float(found[0, 1]) == pytest.approx(last, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["pair", "spans"])
def test_pairs_and_two_spans_are_read_as_in_training(train, predict, tmp_path, kind):
    one_fit = "data.cross_validate=false"  # So that the saved probe made the stored predictions.
    if kind == "pair":
        probe = train(FRAME[["text", "second", "label"]], "data.text_column=[text,second]", one_fit)
        found = probe.probabilities(list(zip(FRAME.text, FRAME.second, strict=True)))
    else:
        probe = train(FRAME, "data.span_column=[span,other]", one_fit)
        found = probe.probabilities(
            FRAME.text, spans=list(zip(FRAME.span, FRAME.other, strict=True))
        )
    lines = predict("own.csv")
    assert found[:, 1].tolist() == pytest.approx(
        [line["probabilities"]["1"] for line in lines], abs=1e-4
    )
    for stored in map(json.loads, (tmp_path / "out/predictions.jsonl").read_text().splitlines()):
        index = list(FRAME.text).index(stored["text"].partition("\n")[0])
        assert stored["probabilities"] == pytest.approx(lines[index]["probabilities"], abs=1e-4)


@pytest.mark.slow
def test_a_probe_of_the_first_release_still_spells_markers_out_and_warns(train):
    probe, text = train(FRAME[["text", "label"]]), "<|start|>user\nThe cat<|end|>"
    today = probe.probabilities([text])
    probe = lightprobe.load_probe(save_in_format_1(probe, "old", first_release=True))
    with pytest.warns(UserWarning, match="spelt out as text"):
        then = probe.probabilities([text])
    [words], _ = encode(HuggingFaceBackbone(probe.record.model.name), [probe.words(text)], [1])
    torch.testing.assert_close(then[0], probe(words[0].mean(0)).softmax(-1))
    assert not torch.allclose(then.log(), today.log(), atol=0.01)


@pytest.mark.slow
def test_odd_texts_are_read_as_text_or_named(train):
    probe, spelt = train(FRAME[["text", "label"]]), '[{"role": "user", "content": "a"}]'
    assert len(probe.label(text for text in ["a cat", spelt])) == 2
    assert probe.token_scores([spelt])[0]["shown"] == spelt
    with pytest.raises(UserError, match="row 1: nan is not a text"):
        probe.label(pd.Series(["a cat", float("nan")]))


@pytest.mark.slow
def test_spans_are_never_ignored_and_the_first_release_keeps_its_own(train):
    probe = train(FRAME[["text", "other", "label"]], "data.span_column=other", "probe.penalty=30")
    with pytest.raises(UserError, match="spans are in its columns"):
        probe.label(FRAME[["text"]][:1], spans=["cat"])
    expected = probe.probabilities(["He is running"], spans=[(10, 13)])
    probe = lightprobe.load_probe(save_in_format_1(probe, "old", first_release=True))
    assert torch.equal(probe.probabilities(["He is running"], spans=["ing"]), expected)


@pytest.mark.slow
def test_the_baselines_see_the_second_span(train, tmp_path):
    rows = [
        {"text": f"{noun} sat ran", "span": noun, "other": word, "label": word}
        for noun in NOUNS
        for word in ("sat", "ran")
    ]
    train(pd.DataFrame(rows), "data.span_column=[span,other]", "text_only=true")
    assert lightprobe.load_results(tmp_path / "out")["baselines"]["text_only"] == 1
