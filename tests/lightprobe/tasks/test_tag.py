import json
import random
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from seqeval.metrics import f1_score, precision_score, recall_score
from seqeval.metrics.sequence_labeling import get_entities
from synthetic import SOLVED, conllu

import lightprobe
from datamodules.treebanks.annotations import spans_of
from lightprobe.cli import main

PHRASES = [
    [("the", "O")],
    [("ran", "O")],
    [("Anna", "B-PER")],
    [("Anna", "B-PER"), ("Smith", "I-PER")],
    [("Smith", "B-PER")],
    [("New", "B-LOC"), ("York", "I-LOC")],
    [("New", "O")],
]


def write(name, count, phrases=PHRASES):
    draw = random.Random(name)
    sentences = [
        [word for phrase in draw.choices(phrases, k=5) for word in phrase] for _ in range(count)
    ]
    Path(name).write_text(
        "\n".join("".join(f"{w}\t{t}\n" for w, t in sentence) for sentence in sentences)
    )
    return sentences


def stored(path):
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [line["gold"] for line in lines], [line["predicted"] for line in lines]


@pytest.mark.parametrize("places", ["BI", "BIES"])
def test_spans_are_seqevals_on_any_sequence_of_tags(places):
    draw, tags = random.Random(0), ["O", *(f"{p}-{kind}" for p in places for kind in ("A", "B-C"))]
    for _ in range(500):
        drawn = draw.choices(tags, k=8)
        assert spans_of(drawn) == {
            (start, last + 1, kind) for kind, start, last in get_entities(drawn)
        }


@pytest.mark.slow
def test_span_f1_leads_and_is_seqevals_as_is_the_look_up_baselines(quick):
    train = write("train", 80)
    test = write("test", 40, [*PHRASES, [("Acme", "B-ORG"), ("Inc", "I-ORG")]])
    write("other", 20)
    settings = "task=tag data.train=train data.dev=other data.test=test data.transfer=[other]"
    results = quick(settings, "controls=[word_type] scores=[online] output=out")
    assert results["headline"] == "span_f1"
    assert "selectivity" in results["metrics"]
    for scores, name in ((results, ""), (results["other_tests"]["transfer:other"], "transfer_")):
        both = stored(f"out/{name}predictions.jsonl")
        found = [scores["metrics"][f"span_{name}"] for name in ("f1", "precision", "recall")]
        assert found == pytest.approx(
            [score(*both) for score in (f1_score, precision_score, recall_score)]
        )
        low, high = scores["intervals"]["span_f1"]
        assert 0 < low < found[0] < high < 1
    seen = Counter(pair for sentence in train for pair in sentence)
    best = {word: tag for (word, tag), _ in reversed(seen.most_common())}
    fallback = Counter(tag for _, tag in seen.elements()).most_common()[0][0]
    guesses = [[best.get(word, fallback) for word, _ in sentence] for sentence in test]
    wanted = f1_score(stored("out/predictions.jsonl")[0], guesses)
    assert results["baselines"]["most_frequent_tag_f1"] == pytest.approx(wanted)
    assert results["baselines_of"]["span_f1"] == ["most_frequent_tag_f1"]


def test_other_tags_lead_with_accuracy(solved):
    rows = [{"text": ["a", f"w{n}", "ran"], "label": ["DET", "NOUN", "VERB"]} for n in range(20)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    results = solved("task=tag data.train=t.jsonl")
    settings = {"task": "tag", "output": "frame"}
    [in_memory] = lightprobe.run(SOLVED, settings, table=pd.DataFrame(rows)).results
    assert in_memory["metrics"] == results["metrics"]
    assert (results["headline"], "span_f1" in results["metrics"]) == ("accuracy", False)
    assert sum(results["counts"][f"{split}_words"] for split in ("train", "dev", "test")) == 60


@pytest.mark.slow
def test_the_table_config_checks_trains_reports_and_labels(quick, tiny_models, capsys):
    write("words.conll", 60)
    settings = ["--config", "table", "task=tag", "data.train=words.conll", "wandb.mode=disabled"]
    settings += [f"backbone.name={tiny_models['gpt2']}", "controls=[shuffle,random]", "output=out"]
    assert not main(["check", *settings])
    assert "B-PER" in capsys.readouterr().out
    assert not main(["train", *settings])
    assert "span_f1" in capsys.readouterr().out
    assert "most_frequent_tag_f1" in next(Path("out").rglob("*.html")).read_text()
    cell = max(Path("out/cells").iterdir())
    results = json.loads((cell / "results.json").read_text())
    assert results["controls"]["random"]["difference"]["value"] == pytest.approx(
        results["metrics"]["span_f1"] - results["controls"]["random"]["metrics"]["span_f1"]
    )
    lines = [json.loads(line) for line in (cell / "predictions.jsonl").read_text().splitlines()]
    labelled = lightprobe.load_probe(cell).label([line["words"] for line in lines])
    assert labelled == [line["predicted"] for line in lines]
    Path("new.conll").write_text("\n".join("\tO\n".join([*line["words"], ""]) for line in lines))
    assert not main(["predict", str(cell), "new.conll"])
    assert [
        json.loads(line)["predicted"] for line in capsys.readouterr().out.splitlines()
    ] == labelled


@pytest.mark.parametrize("tag", ["_", "PUNCT"])
def test_punctuation_that_no_tag_marks_is_warned_of(quick, tag):
    sentences = ([(f"w{n}", "_", 2), ("fell", "_", 0), ("!", tag, 2)] for n in range(20))
    Path("t.conllu").write_text(conllu(*sentences))
    warnings = quick("task=distance data.train=t.conllu trainer.max_epochs=1")["warnings"]
    about = [warning["code"] for warning in warnings if "punctuation" in warning["message"]]
    assert about == (["unmarked_punctuation"] if tag == "_" else [])
