import json
import math
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from synthetic import REPOSITORY, SAMPLE, conllu

import lightprobe
from backbones import HuggingFaceBackbone, UserError
from datamodules import load_treebank
from datamodules.treebanks.annotations import read_tree

TREES = "backbone.kind=trees trainer.max_epochs=15 trainer.lr=0.03 trainer.batch_size=24"


def predictions(folder):
    return list(map(json.loads, Path(folder, "predictions.jsonl").read_text().splitlines()))


def test_a_run_leaves_results_predictions_a_figure_and_a_probe_that_agree(quick):
    results = quick("output=out scores=[dibs,online,curve] controls=[word_type,shuffle,random]")
    metrics, curves, lines = results["metrics"], results["curves"], predictions("out")
    right = [a == b for line in lines for a, b in zip(line["gold"], line["predicted"], strict=True)]
    assert metrics["accuracy"] == pytest.approx(sum(right) / results["counts"]["test_words"])
    low, high = results["intervals"]["accuracy"]
    assert results["baselines"]["majority"] < low < metrics["accuracy"] < high
    assert metrics["accuracy_seen"] > metrics["accuracy"] > metrics["accuracy_unseen"]

    assert metrics["dibs"] == pytest.approx(sum(point["test_loss"] for point in curves["dibs"]))
    assert metrics["curve_sum"] == pytest.approx(
        sum(point["test_loss"] for point in curves["curve"])
    )
    assert metrics["online_bits"] == pytest.approx(curves["online"][-1]["total_bits"])
    uniform = results["counts"]["train_words"] * math.log2(17)
    assert metrics["compression"] == pytest.approx(uniform / metrics["online_bits"])
    controls = {name: control["metrics"] for name, control in results["controls"].items()}
    assert metrics["selectivity"] == metrics["accuracy"] - controls["word_type"]["accuracy"] > 0
    assert controls["shuffle"]["compression"] < 1.2 < metrics["compression"]

    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")
    labels = lightprobe.load_probe("out").label([line["words"] for line in lines])
    assert labels == [line["predicted"] for line in lines]


@pytest.mark.parametrize(("task", "metric"), [("distance", "uuas"), ("depth", "root_accuracy")])
@pytest.mark.slow
def test_trees_are_found_where_they_were_planted_and_not_in_noise(quick, task, metric):
    results = quick(TREES, f"task={task} controls=[random] output=out")
    assert results["metrics"][metric] > 0.97
    assert results["metrics"]["spearman"] > 0.85  # Gold has ties, and predictions have none.
    assert results["controls"]["random"]["metrics"][metric] < 0.4
    lines = predictions("out")
    [answer] = lightprobe.load_probe("out").label([lines[0]["words"]])
    if task == "distance":
        assert [list(edge) for edge in answer] == lines[0]["predicted_with_punctuation"]
    else:
        assert answer == pytest.approx(lines[0]["predicted"], abs=1e-3)


@pytest.mark.parametrize("task", ["distance", "depth"])
@pytest.mark.slow
def test_the_structural_codes_compress_planted_trees_and_not_noise(quick, task):
    results = quick(TREES, f"task={task} controls=[random] scores=[online] trainer.max_epochs=6")
    without_vectors = results["baselines"]["uniform_bits"]
    if task == "depth":  # Depths are far from even, which is worth some bits by itself.
        trees = [read_tree(sentence) for sentence in load_treebank("sample").splits["train"]]
        pairs = Counter((len(tree.heads), depth) for tree in trees for depth in tree.depths)
        words = Counter(len(tree.heads) for tree in trees for _ in tree.depths)
        without_vectors = -sum(k * math.log2(k / words[n]) for (n, _), k in pairs.items())
    assert results["metrics"]["online_bits"] < 0.75 * without_vectors
    assert results["controls"]["random"]["metrics"]["online_bits"] > 0.99 * without_vectors


def test_uuas_leaves_out_punctuation_by_its_upos_and_its_twin_does_not(quick):
    sentence = [("a", "X", 3), (",", "PUNCT", 3), ("b", "X", 0), ("c", "X", 1)]
    Path("test.conllu").write_text(conllu(sentence, [("!", "PUNCT", 0)]))
    results = quick("task=distance data.test=test.conllu output=out")
    assert results["counts"]["test_edges"] == 2
    assert results["baselines"]["chain"] == 1 / 2
    assert results["baselines"]["chain_per_sentence"] == pytest.approx((1 / 3 + 1) / 2)
    first, second = predictions("out")
    assert results["metrics"]["uuas"] == first["uuas"]
    assert results["metrics"]["uuas_per_sentence"] == pytest.approx(
        (first["uuas_with_punctuation"] + 1) / 2
    )
    assert second["uuas"] is None


@pytest.mark.slow
def test_changing_test_labels_changes_no_trained_weight_and_changing_dev_labels_does(quick):
    def weights(name, split=None):
        shutil.copytree(SAMPLE, name)
        if split:
            path = Path(name, f"{split}.conllu")
            path.write_text(
                path.read_text().replace("\tNOUN\t", "\tNEW\t").replace("\tDET\t", "\tX\t")
            )
        files = " ".join(f"data.{part}={name}/{part}.conllu" for part in ("train", "dev", "test"))
        results = quick(
            files, f"output={name}/out scores=[dibs,online] trainer.max_epochs=6 data.limit=40"
        )
        assert all(map(math.isfinite, results["metrics"].values()))
        return load_file(f"{name}/out/probe.safetensors")["networks.0.0.weight"], results

    (plain, before), (same, after) = weights("plain"), weights("test", "test")
    assert torch.equal(plain, same)
    assert after["metrics"]["accuracy"] < before["metrics"]["accuracy"]
    assert after["counts"]["test_unseen_labels"] > before["counts"].get("test_unseen_labels", 0)
    assert not torch.equal(plain, weights("dev", "dev")[0])


def test_tagging_needs_no_heads_and_every_score_is_finite_with_labels_that_training_lacks(quick):
    for split in ("train", "dev", "test"):
        text = re.sub(r"\t\d+\t(?=[a-z])", "\t99\t", (SAMPLE / f"{split}.conllu").read_text())
        Path(split).write_text(text if split == "train" else text.replace("\tDET\t", "\tNEW\t"))
    settings = (
        "data.train=train data.dev=dev data.test=test data.limit=30 trainer.variational_epochs=2"
    )
    results = quick(settings, "scores=[dibs,online,curve,variational,sdl,conditional]")
    assert results["counts"]["test_unseen_labels"] > 10
    assert all(map(math.isfinite, results["metrics"].values()))
    with pytest.raises(UserError, match="HEAD"):
        quick("data.train=train task=depth")


@pytest.mark.slow
def test_the_counts_and_baselines_of_ewt(real_data):
    from datamodules import TaggingDataModule, TreeDataModule
    from lightprobe.models import source_of
    from lightprobe.tasks.base import make_task

    vectors = real_data / "vectors" / "glove.6B.50d.top25k.txt.gz"
    found = {}
    for name, kind in (("upos", TaggingDataModule), ("distance", TreeDataModule)):
        settings = {"task": name, "backbone.kind": "static", "backbone.name": vectors}
        config = lightprobe.load_config("pos_distilgpt2", settings)
        task = make_task(config)
        data = kind(task.treebank, [source_of(config)])
        data.setup()
        baselines = task.probe_target.baselines(data, 0, "test")
        found |= data.counts | {b.name: round(b.value, 4) for b in baselines}
        found.setdefault(
            "uniform", round(data.counts["train_words"] * math.log2(len(data.classes) or 1))
        )
    wanted = {"train_words": 204_577, "dev_words": 25_147, "test_words": 25_094, "uniform": 836_201}
    wanted |= {"majority": 0.1643, "most_frequent_tag": 0.8617}
    wanted |= {"test_edges": 19_952, "chain": 0.4305, "chain_per_sentence": 0.5348}
    assert {name: found[name] for name in wanted} == wanted
    assert task.notes == []


def test_a_feature_is_probed_on_the_words_that_have_it_and_transfers(quick, real_data):
    french = "data.name=fr_sequoia data.limit=300 task=feature backbone.layer=0"
    results = quick(french, "data.feature=Number data.transfer=[en_ewt]")
    assert results["metrics"]["accuracy"] > 0.85 > results["baselines"]["majority"]
    english = results["other_tests"]["transfer:en_ewt"]
    direct = quick(
        french,
        "data.feature=Number",
        f"data.test={real_data}/ud/UD_English-EWT/en_ewt-ud-test.conllu.gz",
    )
    assert (
        english["metrics"]["accuracy"]
        == direct["metrics"]["accuracy"]
        != results["metrics"]["accuracy"]
    )
    assert english["baselines"] == direct["baselines"]
    with pytest.raises(UserError, match=r"features are: .*Gender"):
        quick(french, "data.feature=number")


@pytest.mark.parametrize("task", ["xpos", "deprel"])
def test_the_other_tagging_tasks_beat_the_majority(quick, task):
    results = quick(f"task={task} controls=[word_type] probe.kind=mlp probe.dropout=0.1")
    assert results["intervals"]["accuracy"][0] > results["baselines"]["majority"] + 0.2


@pytest.mark.slow
def test_conditional_probing_credits_a_layer_only_with_what_layer_0_lacks(quick):
    settings = (
        "scores=[conditional,sdl,variational] trainer.variational_epochs=10 trainer.max_epochs=8"
    )
    first, top = (quick(settings, f"backbone.layer={layer}") for layer in (0, 2))
    assert abs(first["metrics"]["conditional_information"]) < 0.1
    assert top["metrics"]["conditional_information"] > 0.3
    assert top["lower_bounds"] == ["sdl_bits", "sample_complexity"]
    assert top["metrics"]["sample_complexity"] == top["counts"]["train_words"]
    assert top["metrics"]["variational_bits"] > top["metrics"]["variational_model_bits"] > 0


@pytest.mark.parametrize("architecture", ["gpt2", "xlnet"])
def test_a_second_run_loads_no_model_and_a_probe_refuses_another(
    quick, tiny_models, monkeypatch, architecture
):
    settings = f"backbone.kind=hf backbone.name={tiny_models[architecture]} data.limit=20"
    first = quick(settings, "output=first")
    probe = lightprobe.load_probe("first")
    assert len(probe.label(["Cats don't purr."])[0]) == 5
    with pytest.raises(UserError, match="differs from that in: weights"):
        probe.label(["Cats purr."], HuggingFaceBackbone(tiny_models["bert"]))

    monkeypatch.setattr("backbones.hf.backbone.load_model", lambda *_, **__: pytest.fail("loaded"))
    assert quick(settings, "output=second")["metrics"] == first["metrics"]
    with pytest.raises(pytest.fail.Exception):
        quick(settings, "backbone.pooling=last")


@pytest.mark.parametrize(
    ("example", "setting"),
    [
        ("head_side_task", "task=head_side"),
        ("gated_probe", "probe.kind=gated"),
        ("suffix_backbone", ""),
    ],
)
@pytest.mark.slow
def test_each_example_plugin_is_short_and_gets_every_score_and_control(quick, example, setting):
    path, backbone = (
        REPOSITORY / "examples" / f"{name}.py" for name in (example, "suffix_backbone")
    )
    assert len(path.read_text().splitlines()) < 40
    results = quick(
        f"plugins=[{path},{backbone}] {setting} output=out data.limit=100 trainer.max_epochs=5",
        "scores=[dibs,online,curve,variational,sdl,conditional] trainer.variational_epochs=2",
        "controls=[word_type,shuffle,random,random_above_embeddings]",
    )
    scores = {
        "dibs",
        "online_bits",
        "curve_sum",
        "variational_bits",
        "sdl_bits",
        "conditional_information",
    }
    assert all(
        scores < control["metrics"].keys() for control in [results, *results["controls"].values()]
    )
    assert results["controls"]["shuffle"]["difference"]["p"] < 0.01
    line = predictions("out")[0]
    assert lightprobe.load_probe("out").label([line["words"]]) == [line["predicted"]]


def test_bfloat16_products_score_as_float32_does(quick):
    full, mixed = (quick(f"trainer.precision={name}") for name in ("float32", "bfloat16"))
    assert mixed["training"]["dev_loss"] != full["training"]["dev_loss"]
    assert mixed["metrics"]["accuracy"] == pytest.approx(full["metrics"]["accuracy"], abs=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings",
    [
        "scores=[variational,conditional,sdl] trainer.variational_epochs=2",
        *(
            f"task={task} backbone.kind=spelling data.name=null data.run_folds=1 probe.hidden=32"
            for task in ("length", "substring", "character", "presence")
        ),
    ],
)
def test_a_gpu_scores_the_same_with_vectors_resident_or_streamed(quick, monkeypatch, settings):
    resident = quick(settings, "trainer.accelerator=cuda output=resident")
    monkeypatch.setattr("datamodules.vectors.gathering.RESIDENT_SHARE", 0)
    streamed = quick(settings, "trainer.accelerator=cuda output=streamed")
    assert streamed["metrics"] == pytest.approx(resident["metrics"], rel=0.02, abs=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("task", ["upos", "deprel", "distance", "depth"])
def test_a_gpu_scores_as_the_cpu_does(quick, task):
    settings = f"task={task} scores=[dibs,online,curve] controls=[random]"
    cpu, gpu = (
        quick(settings, f"trainer.accelerator={name} output={name}") for name in ("cpu", "cuda")
    )
    assert gpu["provenance"]["device"] != "cpu"
    assert gpu["metrics"] == pytest.approx(cpu["metrics"], rel=0.02, abs=0.02)


def test_the_sample_is_never_a_fallback():
    with pytest.raises(UserError, match="There is no data"):
        load_treebank()
