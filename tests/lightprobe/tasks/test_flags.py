"""Which class is flagged, and when nothing is."""

from pathlib import Path

import numpy as np
import pytest
from synthetic import QUICK

import lightprobe
from backbones import UserError
from lightprobe.cli import main

MODEL = f"plugins={QUICK['plugins'][0]} backbone.kind=suffix backbone.name=s wandb.mode=disabled"


def examples(negative, positive, count):
    """Every second row is positive, and lies far along the first axis."""
    vectors = np.random.default_rng(count).normal(size=(count, 4)).astype(np.float32)
    vectors[1::2, 0] += 10
    return vectors, [negative, positive] * (count // 2)


def fit(negative, positive, *overrides, dev=200):
    sizes = {"train": 60, "dev": dev, "test": 40}
    parts = {split: examples(negative, positive, size) for split, size in sizes.items()}
    vectors, labels = ({split: part[n] for split, part in parts.items()} for n in (0, 1))
    keys = ["scores=[]", "probe.solver=exact", "probe.penalty=0.1", *overrides]
    return lightprobe.probe_tensors(vectors, labels, keys, return_probe=True)


def flags(probe):
    return [line["flagged"] for line in probe.predict(np.float32([[-2, 0, 0, 0], [10, 0, 0, 0]]))]


@pytest.mark.parametrize(
    "classes", [("0", "1"), ("False", "True"), ("no", "Yes"), ("negative", "POSITIVE")]
)
def test_plain_pairs_need_no_name(classes):
    results, probe = fit(*classes)
    assert [name.lower() for name in probe.classes] == [name.lower() for name in classes]
    assert flags(probe) == [False, True]
    assert results["metrics"]["recall_at_fpr"] == 1


def test_other_pairs_flag_nothing_until_one_is_named(tmp_path):
    results, probe = fit("low-stakes", "high-stakes")
    probe.save(tmp_path)
    probe = lightprobe.load_probe(tmp_path)
    assert probe.classes == ["high-stakes", "low-stakes"]
    assert probe.direction[0] < -0.9
    assert flags(probe) == [None, None]
    assert probe.threshold is None
    assert not results["metrics"].keys() & {"recall_at_fpr", "false_positive_rate"}
    with pytest.raises(UserError, match=r"data\.positive_class"):
        probe.set_threshold(np.zeros((200, 4)), 0.1)
    with pytest.raises(UserError, match=r"data\.positive_class"):
        fit("low-stakes", "high-stakes", "headline=recall_at_fpr")
    _, named = fit("low-stakes", "high-stakes", "data.positive_class=high-stakes")
    assert named.direction[0] > 0.9
    assert flags(named) == [False, True]


def test_a_name_wins_over_what_the_labels_suggest():
    assert flags(fit("yes", "no", "data.positive_class=no")[1]) == [False, True]


def test_too_few_negatives_give_no_threshold_and_name_the_rate_that_they_allow():
    results, probe = fit("no", "yes", dev=30)
    offer = r"takes 99 negatives .* The lowest rate that 15 allow is 0\.063\."
    assert not results["metrics"].keys() & {"recall_at_fpr", "false_positive_rate"}
    assert any("0.063" in note for note in results["notes"])
    with pytest.warns(UserWarning, match=offer):
        assert flags(probe) == [None, None]
    negatives = examples("no", "yes", 30)[0][::2]
    with pytest.raises(UserError, match=offer):
        probe.set_threshold(negatives, 0.01)
    with pytest.raises(UserError, match=offer):
        fit("no", "yes", "headline=recall_at_fpr", dev=30)
    probe.set_threshold(negatives, 0.063)
    assert probe.record.false_positive_rate == 0.063
    assert flags(probe) == [False, True]
    asked, _ = fit("no", "yes", "data.false_positive_rate=0.05", dev=30)
    assert "few_negatives" in {warning["code"] for warning in asked["warnings"]}


@pytest.mark.usefixtures("quick")
def test_a_monitor_asks_for_the_class_before_it_reads_a_text(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTPROBE_CACHE", str(tmp_path / "empty"))
    rows = [f"{n}{end},{end}\n" for n in range(20) for end in ("ted", "ing")]
    Path("a.csv").write_text("text,label\n" + "".join(rows))
    assert main(["train", "--config", "monitor", "data.train=a.csv", *MODEL.split()]) == 2
    assert "data.positive_class" in capsys.readouterr().err
    assert not [*(tmp_path / "empty").rglob("*.safetensors")]
