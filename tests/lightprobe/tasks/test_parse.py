import io
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from synthetic import SAMPLE, TreeOracle, conllu
from udtools import udeval

import lightprobe
from backbones import Encoded, UserError
from datamodules import load_treebank
from datamodules.treebanks.annotations import relations
from lightprobe.cli import main


class ParseOracle(TreeOracle):
    """The tree's vectors, and a coordinate for each relation."""

    widths = (32 + 40,)

    def encode(self, texts, layers, device):
        sentences = [
            sentence for split in load_treebank("sample").splits.values() for sentence in split
        ]
        names = {sentence.words: relations(sentence) for sentence in sentences}
        known = sorted({name for relations in names.values() for name in relations})
        for text, encoded in zip(texts, super().encode(texts, layers, device), strict=True):
            named = torch.eye(40)[[known.index(name) for name in names[text.words]]]
            named *= self.fingerprint["init"] == "pretrained"
            yield Encoded(encoded.indices, {0: torch.cat([encoded.vectors[0], named], 1)})


def lines_of(folder):
    return [*map(json.loads, Path(folder, "predictions.jsonl").read_text().splitlines())]


def official_scores(gold, predicted):
    files = [udeval.load_conllu(io.StringIO(text), "", {}) for text in (gold, predicted)]
    scores = udeval.evaluate(*files)
    return {"las": scores["LAS"].f1, "uas": scores["UAS"].f1}


@pytest.mark.slow
def test_parses_are_found_where_they_were_planted_and_not_in_noise(quick):
    lightprobe.register_backbone("parses", ParseOracle)
    settings = "task=parse backbone.kind=parses controls=[random] trainer.batch_size=24"
    results = quick(settings, "trainer.max_epochs=12 trainer.lr=0.03 output=out")
    twin = results["controls"]["random"]["metrics"]
    assert results["metrics"]["las"] > 0.94
    assert results["intervals"]["las"][0] > 0.85 > 0.4 > results["baselines"]["chain_las"]
    assert results["metrics"]["root_accuracy"] == 1
    assert twin["las"] < twin["uas"] < 0.25
    figures = lightprobe.write_report("out").parent / "figures"
    assert [path.name for path in figures.glob("*.png")] == ["parse-parses.png"]


@pytest.mark.slow
def test_scores_equal_the_official_scorers_on_the_trees_that_predict_prints(
    quick, tiny_models, capsys
):
    def row(*columns):
        return "\t".join(
            [*map(str, columns[:2]), "_", "X", "_", "_", *map(str, columns[2:]), "_\t_\n"]
        )

    awkward = [
        "1-2\tdu" + "\t_" * 8 + "\n",
        row(1, "de", 3, "case"),
        row(2, "le", 3, "det:poss"),
        row(3, "big cat", 0, "root"),
        "3.1\tgone\t_\tX\t_\t_\t_\t_\t3:dep\t_\n",
        row(4, "purrs", 3, "reparandum"),
        "\n",
        row(1, "Yes", 0, "root"),
        "\n",
    ]
    gold = (SAMPLE / "test.conllu").read_text().rstrip() + "\n\n" + "".join(awkward)
    Path("gold.conllu").write_text(gold)
    model = f"backbone.kind=hf backbone.name={tiny_models['gpt2']} backbone.spacing=treebank"
    results = quick(model, "task=parse data.test=gold.conllu output=out")
    assert results["counts"]["test_unseen_labels"] >= 1
    assert 0 < results["metrics"]["las"] < results["metrics"]["uas"] < 1
    capsys.readouterr()
    assert main(["predict", "out", "gold.conllu", "--conllu"]) == 0
    for name, value in official_scores(gold, capsys.readouterr().out).items():
        assert results["metrics"][name] == pytest.approx(value, abs=1e-12)
        right = sum(line[name] * len(line["words"]) for line in lines_of("out"))
        assert right / results["counts"]["test_words"] == pytest.approx(value)
    assert main(["predict", "out", "gold.conllu"]) == 0
    printed = map(json.loads, capsys.readouterr().out.splitlines())
    assert [line["predicted"] for line in printed] == [
        line["predicted"] for line in lines_of("out")
    ]

    Path("new.txt").write_text("\nCats don't purr.\n")
    assert main(["predict", "out", "new.txt", "--conllu"]) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert [columns[1] for columns in rows] == ["Cats", "do", "n't", "purr", "."]
    [tree] = lightprobe.load_probe("out").label(["Cats don't purr."])
    assert [(int(columns[6]), columns[7]) for columns in rows] == tree

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightprobe_core.lines.MAX_DATA_BYTES", 10)
        for arguments in ("new.txt --lines --conllu", "gold.conllu --conllu", "gold.conllu"):
            assert main(["predict", "out", *arguments.split()]) == 2
            assert "is over the limit" in capsys.readouterr().err


def test_the_first_rows_train_as_a_distance_probe_does(quick, capsys):
    weights = {}
    for task in ("distance", "parse"):
        quick(f"task={task} output={task} probe.rank=8 trainer.max_epochs=1 data.limit=100")
        weights[task] = load_file(f"{task}/probe.safetensors")["networks.0.0.weight"][:8]
    torch.testing.assert_close(weights["parse"], weights["distance"], atol=1e-4, rtol=0)
    assert main(["predict", "distance", str(SAMPLE / "test.conllu"), "--conllu"]) == 2
    assert "needs a probe of task=parse" in capsys.readouterr().err


def test_the_trivial_guesses_learn_from_training_alone(quick):
    def write(name, *sentences):
        text = conllu(
            *([(form, "X", head) for form, head, _ in sentence] for sentence in sentences)
        )
        for _, _, relation in (word for sentence in sentences for word in sentence):
            text = text.replace("\tdep\t", f"\t{relation}\t", 1)
        Path(name).write_text(text)

    write("train", *[[("go", 0, "ROOT"), ("to", 1, "obl:to"), ("it", 2, "obj")]] * 2)
    write("test", [("it", 2, "nsubj"), ("go", 0, "root")], [("go", 0, "root"), ("it", 1, "obl")])
    results = quick("task=parse data.train=train data.dev=train data.test=test")
    assert results["classes"] == ["obj", "obl", "root"]
    assert results["baselines"] == {
        "chain_uas": 2 / 4,
        "chain_las": 1 / 4,
        "most_frequent_relation": 2 / 4,
        "most_frequent_root": 1.0,
    }
    for missing in ("_", "root"):
        write("test", [("go", 0, "root"), ("it", 1, missing)])
        with pytest.raises(UserError, match=f"test, line 2: DEPREL is '{missing}'"):
            quick("task=parse data.test=test")


@pytest.mark.slow
def test_the_scores_of_effort_run_on_an_mlp_and_noise_is_not_compressed(quick):
    settings = "task=parse backbone.kind=trees backbone.init=random probe.kind=mlp probe.hidden=8"
    results = quick(settings, "scores=[dibs,online] data.limit=16 trainer.max_epochs=1")
    assert results["baselines"]["prior_bits"] < results["baselines"]["uniform_bits"]
    assert 0.5 < results["metrics"]["compression_over_prior"] < 1.05
    assert results["metrics"]["dibs"] > 0


@pytest.mark.cuda
def test_a_gpu_parses_as_the_cpu_does(quick):
    settings = "task=parse scores=[dibs,online] controls=[random]"
    cpu, gpu = (
        quick(settings, f"trainer.accelerator={name} output={name}") for name in ("cpu", "cuda")
    )
    assert gpu["metrics"] == pytest.approx(cpu["metrics"], rel=0.05, abs=0.05)
