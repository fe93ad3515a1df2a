import numpy as np
import pandas as pd
import pytest
import torch
from planted import NEURONS, PLANTED, is_long
from sklearn.feature_selection import f_classif, r_regression
from sklearn.linear_model import LogisticRegression

import lightprobe
from backbones import UserError
from lightprobe.views.terminal import plain_console, show_results
from probes import Member
from probes.units import associations

FEW = ["scores=[neurons]", "backbone.layer=4"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("classes", [2, 4, None])
def test_shares_of_variance_are_those_of_scikit_learn(classes):
    random = np.random.default_rng(0)
    labels = random.integers(-1, classes, 300) if classes else random.normal(size=300) + 1e4
    inputs = random.normal(size=(300, 5)) + np.outer(labels, [0, 1, -0.8, 0, 0]) + 1e5
    inputs[:, 4] = 7
    batches = [
        {"features": torch.tensor(inputs[None, n : n + 70]), "labels": torch.tensor(part[None])}
        for n in range(0, 300, 70)
        for part in [labels[n : n + 70]]
    ]
    [found] = associations([Member(torch.nn.Identity())], batches, classes)
    inputs, labels = inputs[labels >= 0, :4] - inputs[0, :4], labels[labels >= 0]
    expected = r_regression(inputs, labels) ** 2
    if classes:
        ratio = f_classif(inputs, labels)[0] * (classes - 1) / (len(labels) - classes)
        expected = ratio / (1 + ratio)
    assert found.share.tolist() == pytest.approx([*expected, 0], abs=1e-6)
    assert classes == 4 or found.sign[1:3].tolist() == [1, -1]


@pytest.mark.slow
def test_three_planted_neurons_are_found_with_their_words(capsys):
    done = lightprobe.run(PLANTED, [*FEW, "trainer.max_epochs=2", "controls=[shuffle,random]"])
    [results] = done.results
    *best, fourth = results["lists"]["top_units"][:4]
    assert {row["unit"]: row["is"] for row in best} == {
        unit: f"{'high' if sign > 0 else 'low'} for tall" for unit, sign in NEURONS.items()
    }
    assert fourth["explained"] < 0.01 < 0.5 < best[-1]["explained"]
    assert all(is_long(word) for row in best for word in row["words"])
    curve = pd.DataFrame(results["curves"]["neurons"]).set_index("units")
    assert list(curve.index) == [1, 2, 4, 8, 16]
    # The best that k neurons allow, which each hold the classes 2.5 deviations apart.
    # The test has 553 words, so the first of these deviates by 0.013.
    assert list(curve["score"]) == pytest.approx([0.894, 0.961, *[0.985] * 3], abs=0.04)
    assert curve.at[2, "random"] < 0.8
    for control in results["controls"].values():
        assert max(point["score"] for point in control["curves"]["neurons"]) < 0.65
    show_results(results, plain_console())
    assert best[0]["words"][0] in capsys.readouterr().out
    page = done.report()
    assert (page.parent / "figures/long-word-neurons.png").exists()
    assert "Top units" in page.read_text()


@pytest.mark.slow
def test_the_ranking_sees_only_training_data_and_the_score_is_a_refit():
    random, sizes = np.random.default_rng(0), {"train": 400, "dev": 200, "test": 1000}
    labels = {split: random.integers(2, size=size) for split, size in sizes.items()}
    vectors = {split: random.normal(size=(size, 6)) for split, size in sizes.items()}
    for split, matrix in vectors.items():
        matrix[:, 2] += labels[split]
        matrix[:, 5] += 9 * labels[split] * (split != "train")
    results = lightprobe.probe_tensors(vectors, labels, ["scores=[neurons]", "probe.solver=exact"])
    assert results["lists"]["top_units"][0]["unit"] == 2
    plain = LogisticRegression().fit(vectors["train"][:, [2]], labels["train"])
    odds = plain.decision_function(vectors["test"][:, [2]])
    auroc = (odds[labels["test"] == 1, None] > odds[labels["test"] == 0]).mean()
    assert results["curves"]["neurons"][0]["score"] == pytest.approx(auroc, abs=1e-4)


@pytest.mark.slow
def test_a_table_of_quantities_lists_words_and_not_texts():
    random, words = np.random.default_rng(0), ["a", "to", "the", "word", "words", "longer"]
    texts = [[*random.choice(words, 4), str(n)] for n in range(200)]
    longs = np.array([sum(map(is_long, text)) for text in texts]) + 0.5
    pd.DataFrame({"text": map(" ".join, texts), "up": longs, "down": -longs}).to_csv("rows.csv")
    table = ["task=label", "data.train=rows.csv", "data.label_column=[up,down]"]
    table += ["probe.solver=exact", "text_only=false", "data.cross_validate=true", "data.folds=2"]
    [results] = lightprobe.run(PLANTED, [*FEW, *table]).results
    rows = pd.DataFrame(results["lists"]["top_units"]).groupby("label").head(3)
    for label, listed in rows.groupby("label"):
        assert set(listed["unit"]) == set(NEURONS)
        assert all(
            is_long(entry[0]) == (label == "up") or entry[0].isdigit() for entry in listed["words"]
        )
    assert results["curves"]["neurons"][2]["score"] > 0.5


@pytest.mark.slow
def test_a_relation_reads_each_unit_in_both_of_its_words():
    overrides = ["task=deprel", "probe.solver=exact", "probe.penalty=0.01", "data.limit=60"]
    [results] = lightprobe.run(PLANTED, [*FEW, *overrides]).results
    assert {row["unit"] for row in results["lists"]["top_units"][:3]} == set(NEURONS)
    assert results["curves"]["neurons"][-1]["units"] == 16


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=distance", "asks about trees"),
        ("task=label data.train=x.csv probe.kind=attention", "one vector for each label"),
        ("scores=[neurons,online] headline=online_bits", "Choose another headline"),
    ],
)
def test_what_has_no_units_to_rank_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        lightprobe.load_config(PLANTED, [*FEW, *overrides.split()])
