"""Whole runs, mostly on a model that is built to use one feature and to ignore another."""

import json
import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from agreeing_lstm import NOUNS, config_for, write_lstm_and_table
from concept_erasure import LeaceEraser
from plain_hooks import load, log2_p
from rich.console import Console
from synthetic import SOLVED, conllu
from tiny_models import BLOCKS, CPU, WINDOW, encode
from wandb_files import offline_runs

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from backbones.lstm.backbone import LstmEditor
from datamodules import load_treebank
from datamodules.treebanks.loading import SAMPLE_FOLDER
from lightprobe.config.cells import load_experiment
from lightprobe.interventions.erase import Erase
from lightprobe.interventions.steer import Steer
from lightprobe.running.plan import make_plan
from lightprobe.store.study import Study
from lightprobe.views.terminal import show_study
from probes import Eraser

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    write_lstm_and_table(folder := tmp_path_factory.mktemp("agreeing"))
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(quick):
    pass


def run(config, overrides=""):
    [results] = lightprobe.run(config, overrides.split()).results
    return results


def codes(results):
    return [warning["code"] for warning in results["warnings"]]


@pytest.mark.parametrize(("label", "verdict"), [("number", "used"), ("colour", "not used")])
def test_both_features_are_read_and_only_one_is_used(toy, label, verdict):
    results = run(config_for(toy, label))
    erase, steer = results["interventions"].values()
    assert results["metrics"]["auroc"] == 1
    assert erase["verdict"] == steer["verdict"] == verdict
    assert codes(results).count("not_above_control") == 2 * (verdict == "not used")
    for name, kind in (("erase", Erase), ("steer", Steer)):
        measured = results["interventions"][name]
        assert kind.finding(measured).endswith(measured["reason"])
        assert (measured["reason"] in str(results["warnings"])) == (verdict == "not used")
    assert steer["flipped"] > 0.95 if verdict == "used" else steer["flipped"] < 0.1
    assert (erase["rank"], erase["fresh_score"]) == (1, erase["fresh_constant"])


@pytest.mark.parametrize(("columns", "rank", "damage"), [("[size,hue]", 2, 1.9), ("hue", 1, 0)])
def test_quantities_are_erased_too(toy, columns, rank, damage):
    config = config_for(toy) | {"steer": None, "interventions": ["erase"]}
    results = run(
        config, f"data.label_column={columns} probe.solver=exact data.cross_validate=false"
    )
    erase = results["interventions"]["erase"]
    assert results["metrics"]["r2"] > 0.99
    assert (erase["rank"], erase["damage_bits"]) == (rank, pytest.approx(damage, abs=0.1))
    assert erase["fresh_score"] < 0.001


def test_an_eraser_that_fails_is_caught_by_the_fresh_probe(toy, monkeypatch):
    monkeypatch.setattr(Eraser, "__call__", lambda self, vectors: vectors)
    results = run(config_for(toy))
    erase = results["interventions"]["erase"]
    assert erase["erased_bits"] == erase["clean_bits"]
    assert erase["fresh_score"] == 1
    assert "label_not_erased" in codes(results)
    assert erase["verdict"] == "unclear"
    assert "fresh probe still reads" in erase["reason"]


@pytest.mark.parametrize("solver", ["means", "exact", "adam"])
def test_steering_follows_its_formula_with_every_solver(toy, solver):
    table = pd.read_csv(toy / "rows.csv").assign(split=["train"] * 400 + ["dev", "test"] * 100)
    table.to_csv("rows.csv")
    epochs = "trainer.max_epochs=2 trainer.lr=0.05" if solver == "adam" else ""
    settings = (
        f"data.train=rows.csv probe.solver={solver} steer.strengths=[2,0] output=out {epochs}"
    )
    steer = run(config_for(toy), f"{settings} interventions=[steer]")["interventions"]["steer"]

    weights, direction = torch.load(toy / "model.pt"), lightprobe.load_probe("out").direction
    vectors = weights["encoder.weight"][[int(text.split("n")[-1]) for text in table["text"]]]
    is_second = torch.tensor(table["number"] == "singular")  # Classes are in sorted order.
    means = [vectors[:400][is_second[:400] == side].mean(0) for side in (False, True)]
    step = (means[1] - means[0]) @ direction * direction
    vectors, towards = vectors[401::2], 1 - 2 * is_second[401::2]

    def odds(strength):
        """Of the other class's answer."""
        squashed = (vectors + strength * towards[:, None] * step).tanh().tanh()
        squashed[:, 1] = 0
        second, first = (squashed @ weights["decoder.weight"][NOUNS : NOUNS + 2].T).T
        return (towards * (second - first)).numpy() / math.log(2)

    idle, double = steer["strengths"]
    assert (idle["strength"], idle["effect_bits"], idle["control_bits"]) == (0, 0, 0)
    for row, strength in ((steer, 1), (double, 2)):
        assert row["effect_bits"] == pytest.approx((odds(strength) - odds(0)).mean(), abs=0.02)
        assert row["flipped"] == pytest.approx((odds(strength) > 0)[odds(0) < 0].mean())
        low, high = row["intervals"]["effect_bits"]
        assert low < row["effect_bits"] < high
    gap = -sum(odds(0)[towards.numpy() == sign].mean() for sign in (1, -1))
    assert steer["clean_gap_bits"] == pytest.approx(gap, abs=0.02)


def test_swapped_answers_are_called_reversed(toy):
    answers = {"steer.answers": {"singular": " are", "plural": " is"}, "interventions": "steer"}
    [results] = lightprobe.run(config_for(toy), answers).results
    assert results["interventions"]["steer"]["verdict"] == "reversed"


def test_cross_validation_intervenes_on_the_first_fold(toy):
    settings = "data.cross_validate=true data.folds=3 trainer.save_probe=false output=out"
    results = run(config_for(toy), settings)
    erase, steer = results["interventions"].values()
    assert (erase["verdict"], steer["verdict"]) == ("used", "used")
    assert steer["rows"] == pytest.approx(200, abs=2)
    assert erase["tokens"] == pytest.approx(2 * steer["rows"], abs=4)
    assert not Path("out/probe.safetensors").exists()


def test_the_final_fit_is_saved_with_the_eraser_that_was_tested(toy):
    settings = "data.cross_validate=true data.folds=3 interventions=[erase,steer]"
    saved = run(config_for(toy), f"{settings} output=out")
    unsaved = run(config_for(toy), f"{settings} trainer.save_probe=false output=other")
    assert saved["interventions"] == unsaved["interventions"]
    assert lightprobe.load_probe("out").edits.eraser.rank == saved["interventions"]["erase"]["rank"]


def test_erasing_tags_gives_what_the_authors_eraser_and_a_plain_hook_do(tiny_models):
    for split, sentences in load_treebank("sample").splits.items():
        short = [sentence for sentence in sentences if len(" ".join(sentence.words)) < WINDOW][:40]
        tagged = (
            [(*word, 0) for word in zip(sentence.words, sentence.upos, strict=True)]
            for sentence in short
        )
        Path(split).write_text(conllu(*tagged))
    files = {split: split for split in ("train", "dev", "test")}
    name, splits = tiny_models["gpt2"], load_treebank(None, **files).splits
    config = SOLVED | {"backbone": {"name": name, "layer": 2}, "interventions": ["erase"]}
    results = run(config | {"data": files}, "probe.penalty=0.1 output=out")
    erase = results["interventions"]["erase"]

    texts = [sentence.text("spaces") for sentence in splits["train"]]
    vectors = torch.cat(encode(HuggingFaceBackbone(name), texts, [2])[0], dim=1)[0].double()
    tags = pd.get_dummies([tag for sentence in splits["train"] for tag in sentence.upos])
    options = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-9}
    oracle = LeaceEraser.fit(vectors, torch.tensor(tags.to_numpy(float)), **options)
    (model, tokenizer), rows = load(name), []
    for sentence in splits["test"]:
        pieces = tokenizer(
            [f" {word}" if n else word for n, word in enumerate(sentence.words)]
        ).input_ids
        ids = [tokenizer.bos_token_id, *(id_ for piece in pieces for id_ in piece)]
        both = [
            log2_p(model, ids, 2, change, range(1, len(ids)))[range(len(ids) - 1), ids[1:]]
            for change in (None, lambda states: oracle(states.double()).float())
        ]
        of_tokens = np.repeat(sentence.upos, [*map(len, pieces)])
        of_tokens[np.equal(ids[1:], tokenizer.vocab["Ġ"])] = ""  # A bare space is in no word.
        rows += zip(of_tokens, *np.negative(both), strict=True)
    tokens = pd.DataFrame(rows, columns=["tag", "clean", "erased"])
    assert (erase["tokens"], erase["rank"]) == (len(tokens), len(tags.columns) - 1)
    assert erase["clean_bits"] == pytest.approx(tokens["clean"].mean(), abs=1e-4)
    assert erase["erased_bits"] == pytest.approx(tokens["erased"].mean(), abs=1e-4)
    by_tag = (tokens["erased"] - tokens["clean"]).groupby(tokens["tag"]).mean()
    assert {tag: found["damage_bits"] for tag, found in erase["by_class"].items()} == pytest.approx(
        by_tag[by_tag.index.isin(tags.columns)].to_dict(), abs=1e-3
    )
    assert len({erase[f"{name}_bits"] for name in ("clean", "erased", "control", "word_type")}) == 4
    torch.testing.assert_close(lightprobe.load_probe("out").edits.eraser(vectors), oracle(vectors))


@pytest.mark.parametrize("task", ["deprel", "tag"])
def test_relations_and_a_file_of_tags_are_erased_in_a_masked_model(tiny_models, task):
    sentences = load_treebank("sample", limit=40).splits["train"]
    lines = (
        "".join(map("{}\t{}\n".format, sentence.words, sentence.upos)) for sentence in sentences
    )
    Path("tags.conll").write_text("\n".join(lines))
    data = {"train": "tags.conll"} if task == "tag" else {"name": "sample", "limit": 20}
    config = SOLVED | {"task": task, "data": data, "backbone": {"name": tiny_models["bert"]}}
    results = run(config, "interventions=[erase] probe.penalty=0.1")
    erase = results["interventions"]["erase"]
    assert erase["rank"] == len(results["classes"]) - 1
    assert erase["fresh_score"] == erase["fresh_constant"]
    assert set() < set(erase["by_class"]) <= set(results["classes"])
    assert erase["erased_bits"] != erase["clean_bits"]


def test_a_chat_is_steered_where_the_models_answer_begins(tiny_models):
    table = pd.read_csv(SAMPLE_FOLDER / "subjects.csv")
    table["text"] = [[{"role": "user", "content": text}] for text in table["text"]]
    settings = {"backbone.name": tiny_models["llama"], "backbone.layer": BLOCKS, "text_only": False}
    settings |= {"data.limit": 20, "wandb.mode": "disabled"}
    with pytest.raises(UserError, match=r"Set data\.generation_prompt=true"):
        lightprobe.run("steer_number", settings, table=table)
    settings |= {"data.generation_prompt": True, "steer.strengths": [0, 1]}
    [results] = lightprobe.run("steer_number", settings, table=table).results
    idle, moved = results["interventions"]["steer"]["strengths"]
    assert idle["effect_bits"] == 0 != moved["effect_bits"]


def test_a_study_shows_the_same_numbers_everywhere_and_resumes(toy, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(Path(name).resolve()))
    settings = [
        "grid.backbone.layer=all",
        "steer.strengths=[0.5,1]",
        "output=out",
        "wandb.mode=offline",
    ]
    done = lightprobe.run(config_for(toy), settings)
    table = pd.read_csv("out/results.csv").set_index("cell")
    logged = {run["config"].get("cell"): run for run in offline_runs("out")}
    for results in done.results:
        (erase, steer), row = results["interventions"].values(), table.loc[results["id"]]
        expected = {
            "erase.erased_bits": erase["erased_bits"],
            "erase.damage_bits_low": erase["intervals"]["damage_bits"][0],
            "erase.damage_bits@plural": erase["by_class"]["plural"]["damage_bits"],
            "steer.effect_bits@0.5": steer["strengths"][0]["effect_bits"],
            "steer.verdict": "used",
        }
        assert row[list(expected)].to_dict() == pytest.approx(expected)
        wandb_run = logged[results["id"]]
        assert {k: wandb_run["summary"][k.replace(".", "/", 1)] for k in expected} == expected
        curve = [
            step["steering/flipped"] for step in wandb_run["history"] if "steering/strength" in step
        ]
        assert curve == [point["flipped"] for point in steer["strengths"]]

    console = Console(record=True, width=200)
    show_study(Study(done.output, done.folders), console)
    page = lightprobe.write_report("out").read_text()
    for shown in (console.export_text(), page.replace("&#34;", '"')):
        assert 'By erasing, the verdict is "used" at layers 0, 1' in shown
        assert "Used: the model" in shown
    for figure in ("read-and-used", "steering", "damage-by-class"):
        assert Path(f"out/report/figures/number-{figure}.pdf").is_file()
    assert "LEACE" in Path("out/report/methods.txt").read_text()
    assert len(pd.read_csv("out/report/tables/steer.csv")) == 2

    # A cell that runs alone gets the numbers that it got in the bank.
    first, second = sorted(Path("out/cells").glob("*/results.json"))
    stamp, stored = first.stat().st_mtime_ns, json.loads(second.read_text())
    second.unlink()
    again = lightprobe.run(config_for(toy), [*settings, "wandb.mode=disabled"])
    assert again.results[1]["interventions"]["erase"] == stored["interventions"]["erase"]
    effect = stored["interventions"]["steer"]["effect_bits"]
    assert again.results[1]["interventions"]["steer"]["effect_bits"] == pytest.approx(effect)
    assert first.stat().st_mtime_ns == stamp


def test_a_run_that_is_stopped_while_it_intervenes_ends_as_an_unbroken_one(toy, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    settings = (
        "probe.solver=adam trainer.max_epochs=2 scores=[curve] data.limit=60 trainer.min_steps=1"
    )
    with monkeypatch.context() as patch:
        patch.setattr(LstmEditor, "run", stop)
        with pytest.raises(KeyboardInterrupt):
            run(config_for(toy), f"{settings} output=out")
    assert not Path("out/results.json").exists()
    resumed, unbroken = (
        run(config_for(toy), f"{settings} output={out}") for out in ("out", "whole")
    )
    assert resumed["interventions"] == unbroken["interventions"]


def test_a_job_that_is_sent_to_a_worker_gives_the_same_numbers(toy):
    alone = run(config_for(toy), "output=alone")
    [job] = make_plan(load_experiment(config_for(toy), ["output=sent"])).jobs
    assert job.loads_model
    assert pickle.loads(pickle.dumps(job)).run() == {}
    assert lightprobe.load_results("sent")["interventions"] == alone["interventions"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("interventions=[erace,steer]", "It has: erase, steer"),
        ("interventions=[erase]", "steer.answers has no effect unless interventions holds steer"),
        ("steer.answers=is", "steer.answers must map names to text"),
        ("steer.answers={plural:~are}", "each of two classes"),
        ("steer.answers={a:~is,b:~are}", r"the table's are \['plural', 'singular'\]"),
        ("steer.answers={singular:~is,plural:~were}", "'were' is not in the vocabulary"),
        ("steer.answers={singular:~is,plural:~'~is'}", "reads the two answers as the same"),
        ("steer.strengths=[nan]", "finite numbers"),
        ("data.label_column=hue probe.solver=exact", "the labels are quantities"),
        ("probe.solver=adam probe.kind=mlp", "steer needs a direction"),
        ("backbone.init=random", "list it under controls"),
        ("backbone.pooling=summary", "summary reads none"),
    ],
)
def test_mistakes_are_refused_while_planning(toy, overrides, message):
    overrides = [override.replace("~", " ") for override in overrides.split()]
    with pytest.raises(UserError, match=message):
        make_plan(load_experiment(config_for(toy), overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("interventions=[erase]", "suffixes gives vectors but predicts no text"),
        ("interventions=[steer]", "With task=upos, use erase"),
        ("interventions=[erase] task=depth probe.solver=adam", "task=depth has none"),
    ],
)
def test_other_models_and_tasks_are_refused_while_planning(overrides, message):
    with pytest.raises(UserError, match=message):
        make_plan(load_experiment(SOLVED, overrides.split()))


@pytest.mark.cuda
def test_a_gpu_gives_the_same_numbers(toy):
    on_cpu, on_gpu = (
        run(config_for(toy), f"trainer.accelerator={device} output={device}")["interventions"]
        for device in (CPU.type, "cuda")
    )
    for name, key in (("erase", "erased_bits"), ("steer", "effect_bits")):
        assert on_gpu[name][key] == pytest.approx(on_cpu[name][key], abs=0.005)


def test_a_transfer_file_changes_nothing_in_erasing(toy):
    config = config_for(toy) | {"steer": None, "interventions": ["erase"]}
    pd.read_csv(toy / "rows.csv")[:50].to_csv("other.csv", index=False)
    found = run(config, "data.transfer=other.csv output=both")
    assert found["interventions"] == run(config)["interventions"]


def test_figures_of_heads_show_each_layers_best(tiny_models):
    keys = {"backbone.name": tiny_models["gpt2"], "backbone.site": "head", "data.limit": 40}
    keys |= {"grid.backbone.head": "all", "grid.backbone.layer": [1, 2], "text_only": False}
    done = lightprobe.run("steer_number", keys | {"wandb.mode": "disabled"})
    place = (
        f"layer {done.best['provenance']['layer']}, head {done.best['config']['backbone']['head']}"
    )
    assert done.plot("steering").legends[0].texts[0].get_text().endswith(place)
    assert "Each layer is at its best head" in done.report().read_text()
