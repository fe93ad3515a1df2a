import json
import statistics
from pathlib import Path

import pytest

import lightprobe
from backbones import UserError

SPELLED = (
    "backbone.kind=spelling data.name=null data.folds=4 data.run_folds=1 controls=[random] "
    "probe.hidden=64 trainer.lr=0.01 trainer.max_epochs=12 output=out"
)
WORDS = [
    a + b + c
    for a in ("", "re", "un")
    for b in ["a", "at", "cat", "do", "sing", "the"]
    for c in ("", "s", "ing")
]


def scores(results):
    return results["metrics"], results["controls"]["random"]["metrics"], results["baselines"]


def predictions():
    return list(map(json.loads, Path("out/predictions.jsonl").read_text().splitlines()))


@pytest.mark.slow
def test_length_is_read_from_vectors_that_spell_and_not_from_noise(quick):
    results = quick(SPELLED, "task=length data.run_folds=2 scores=[dibs,online,curve]")
    spelled, noise, baselines = scores(results)
    assert spelled["mse"] < 0.1 * baselines["mean"]
    assert spelled["f1_weighted"] > 0.97
    assert noise["mse"] > 0.95 * baselines["mean"]
    assert spelled["compression"] > 2 > noise["compression"]
    by_fold = [fold["metrics"]["mse"] for fold in results["folds"]]
    assert (spelled["mse"], results["spread"]["mse"]) == pytest.approx(
        (statistics.mean(by_fold), statistics.stdev(by_fold))
    )
    line = predictions()[0]
    assert lightprobe.load_probe("out").label([line["token"]]) == pytest.approx(
        [line["predicted"]], abs=1e-3
    )


@pytest.mark.slow
def test_so_are_characters_scored_against_the_models_own(quick):
    results = quick(
        SPELLED, "task=character data.positions=3 trainer.max_epochs=5 scores=[dibs,online]"
    )
    spelled, noise, baselines = scores(results)
    assert min(spelled["accuracy_forward"], spelled["accuracy_backward"]) > 0.99
    assert noise["accuracy"] == pytest.approx(baselines["majority"], abs=0.06)
    assert list(results["heads"]) == ["1", "2", "3", "-1", "-2", "-3"]
    heads = results["heads"].values()
    assert spelled["online_bits"] == pytest.approx(
        sum(subtask["metrics"]["online_bits"] for subtask in heads)
    )
    assert spelled["compression"] == pytest.approx(
        baselines["uniform_bits"] / spelled["online_bits"]
    )
    probe = lightprobe.load_probe("out")
    assert probe.readout.weight.shape == (4, 48)
    assert probe.label(["abc"]) == [{"1": "a", "2": "b", "3": "c", "-1": "c", "-2": "b", "-3": "a"}]


def test_so_is_the_presence_of_each_letter(quick):
    spelled, noise, baselines = scores(quick(SPELLED, "task=presence"))
    assert spelled["f1_macro"] > 0.97
    assert noise["f1_macro"] == pytest.approx(baselines["coin"], abs=0.08)
    assert lightprobe.load_probe("out").label(["abba"]) == [["a", "b"]]


def test_so_are_substrings(quick):
    settings = "task=substring backbone.name=runs probe.hidden=128 probe.layers=1"
    results = quick(SPELLED, settings, "trainer.max_epochs=5 trainer.batch_size=256")
    spelled, noise, baselines = scores(results)
    assert min(spelled["f1_positive"], spelled["average_precision"]) > 0.95
    assert results["other_tests"]["balanced"]["metrics"]["accuracy"] > 0.95
    assert noise["average_precision"] == pytest.approx(baselines["chance"], abs=0.08)
    counts = results["counts"]
    assert baselines["chance"] == pytest.approx(counts["test_positives"] / counts["test_pairs"])
    found, missed = (sum(len(line[key]) for line in predictions()) for key in ("found", "missed"))
    alarms = sum(line["false_alarms"] for line in predictions())
    assert spelled["f1_positive"] == pytest.approx(2 * found / (2 * found + missed + alarms))


@pytest.fixture
def words(tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(WORDS))
    return "data.name=null data.words=words.txt backbone.kind=hf"


@pytest.mark.parametrize("architecture", ["bert", "canine", "t5", "llama", "rinna"])
def test_each_of_the_papers_architectures_runs_at_word_level(
    quick, words, tiny_models, architecture
):
    settings = "task=character data.level=word data.positions=1 data.folds=3 probe.hidden=8"
    results = quick(words, settings, f"backbone.name={tiny_models[architecture]}")
    assert results["counts"]["test_words"] == len(set(WORDS))
    assert any("learned" in note for note in results["notes"]) == (architecture == "canine")


@pytest.mark.parametrize("architecture", ["bert", "gpt2", "llama", "t5"])
def test_masked_causal_chat_and_t5_models_answer_the_prompt(
    quick, words, tiny_models, architecture
):
    from sklearn.metrics import f1_score

    settings = {
        "task": "length_prompt",
        "data.words": "words.txt",
        "data.limit": 12,
        "output": "out",
    }
    settings |= {"backbone.name": tiny_models[architecture], "wandb.mode": "disabled"}
    [results] = lightprobe.run(settings | {"prompt": "{word} is {answer}."}).results
    said, gold = [line["predicted"] for line in predictions()], [len(word) for word in WORDS[:12]]
    assert all(1 <= number <= 20 for number in said)
    assert results["metrics"]["f1_weighted"] == pytest.approx(
        f1_score(gold, said, average="weighted")
    )
    constant = [min(statistics.multimode(gold))] * 12
    assert results["baselines"]["constant"] == pytest.approx(
        f1_score(gold, constant, average="weighted")
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            "backbone.kind=static backbone.name=vectors.txt data.level=word data.words=words.txt",
            "no word level",
        ),
        ("backbone.name={canine}", "no vocabulary of subwords. Set data.level=word"),
        ("backbone.name={bert} data.level=word data.words=empty.txt", "empty.txt is empty"),
        (
            "backbone.name={bert} data.level=word data.words=words.txt data.folds=99",
            "99 folds need",
        ),
        ("backbone.name={bert} data.limit=5", "10 folds need"),
    ],
)
def test_what_cannot_be_probed_is_refused(quick, words, tiny_models, settings, cause):
    Path("vectors.txt").write_text("a 1 2\nb 3 4\n")
    Path("empty.txt").write_text("#!comment\n\n")
    with pytest.raises(UserError, match=cause):
        quick("task=length data.name=null backbone.kind=hf", settings.format_map(tiny_models))
