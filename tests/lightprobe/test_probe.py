"""`lightprobe.probe` and `lightprobe probe`, which must equal the config `table`."""

import tempfile
from pathlib import Path

import datasets
import pandas as pd
import pytest
import transformers
from planted_rows import PLANTED_ROWS, write_rows

import lightprobe
from backbones import UserError
from lightprobe.cli import main

MODEL, KEYS = "a_0_3:-3", PLANTED_ROWS.split()


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    write_rows("rows.csv", 50)
    write_rows("other.csv", 40, source="other")
    return pd.read_csv("rows.csv")


def by_class(frame):
    return {label: list(texts) for label, texts in frame.groupby("label")["text"]}


def probe(data, **options):
    return lightprobe.probe(MODEL, data, **{"layer": 1, "overrides": KEYS} | options)


def test_both_doors_give_the_cells_of_the_config(rows):
    rows.set_axis(["review", "mood"], axis=1).to_csv("named.csv", index=False)
    keys = [*KEYS, "data.text_column=review", "data.label_column=mood", "data.positive_class=no"]
    long = lightprobe.run("table", [*keys, f"backbone.name={MODEL}", "data.train=named.csv"])
    names = {"text_column": "review", "label_column": "mood", "positive": "no"}
    short = probe(Path("named.csv"), layer=None, output="short", **names)
    assert main(["probe", MODEL, "named.csv", *keys, "output=command"]) == 0
    ids = [cell["id"] for cell in long.results]
    assert len(ids) == 2
    assert [cell["id"] for cell in short.results] == ids
    assert [*lightprobe.load_study("command")["cell"]] == ids
    assert short.output == Path("short")
    assert short.best["classes"] == ["yes", "no"]


def test_the_command_takes_several_models_and_a_file_for_each_class(rows, capsys):
    for label, texts in by_class(rows).items():
        Path(f"{label}.txt").write_text("\n".join(texts))
    assert main(["probe", "[a_1_1,b_1]", "{yes: yes.txt, no: no.txt}", "--dry-run", *KEYS]) == 0
    assert "Cells: 3," in capsys.readouterr().out


def test_every_form_of_a_table_gives_one_score(rows):
    keys = [*KEYS, "data.folds=2"]
    rows = rows.sort_values("label", kind="stable")
    rows.to_csv("rows.csv", index=False)
    for label, texts in by_class(rows).items():
        Path(f"{label}.txt").write_text("\n".join(texts))
    expected = probe("rows.csv", overrides=keys).best["metrics"]
    assert expected["auroc"] > 0.85
    for data in (
        rows,
        rows.to_dict("list"),
        datasets.Dataset.from_dict(rows.to_dict("list")),
        dict(reversed(by_class(rows).items())),
        {"yes": Path("yes.txt"), "no": by_class(rows)["no"]},
        {"yes": Path("yes.txt"), "no": "no.txt"},
    ):
        assert probe(data, overrides=keys).best["metrics"] == pytest.approx(expected)


def test_keys_are_splits_only_where_they_hold_labelled_tables(rows):
    other = pd.read_csv("other.csv")
    assert probe({"train": rows, "test": other}).best["metrics"]["auroc"] < 0.15
    no, yes = by_class(rows).values()
    assert probe({"train": no, "test": yes}, positive="test").best["classes"] == ["train", "test"]
    assert probe({True: yes, False: no}, positive=False).best["classes"][1].lower() == "false"


def test_transfer_sets_in_memory_equal_the_file(rows):
    other = pd.read_csv("other.csv")

    def scores(transfer):
        tests = probe(rows, transfer=transfer).best["other_tests"]
        return {name: pytest.approx(test["metrics"]["auroc"]) for name, test in tests.items()}

    found = probe(rows, transfer=["other.csv", other, by_class(other), rows]).best
    tests = {name: test["metrics"]["auroc"] for name, test in found["other_tests"].items()}
    turned = tests["transfer:other.csv"]
    assert turned < 0.15
    assert tests["transfer:transfer table 2"] == tests["transfer:transfer table 3"] == turned
    assert tests["transfer:table"] == found["metrics"]["auroc"]
    assert scores({"turned": other}) == {"transfer:turned": turned}
    assert scores(by_class(other)) == {"transfer:transfer table 1": turned}


@pytest.mark.slow
def test_without_an_output_the_working_folder_stays_as_it_was(chat_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    nouns = ["cat", "dog", "man", "mat", "sea", "book", "word", "shore", "garden", "number"]
    texts = {verb: [f"The {noun} {verb}" for noun in nouns] for verb in ("sat", "is")}
    before = sorted(Path().rglob("*"))
    done = lightprobe.probe(model, texts, tokenizer=tokenizer, positive="sat", layer=range(2))
    assert done.probe.label(["The old cat sat", "The old cat is"]) == ["sat", "is"]
    assert done.plot().axes
    page = done.report()
    del done
    assert "<html" in page.read_text()
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"overrides": [*KEYS, "grid.backbone.layer=[0]"]}, "backbone.layer is set both"),
        ({"overrides": [*KEYS, "cluster.slurm.queue=gpu"]}, "needs output="),
        ({"pooling": "lats"}, "backbone.pooling must be one of"),
        ({"tokenizer": object()}, "goes with model= in memory"),
        ({"transfer": {"rows.csv": pd.DataFrame()}}, "name of the training data"),
        ({"transfer": {"text": ["a", "b"], "label": ["yes"]}}, "columns of one length"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(options, said):
    with pytest.raises(UserError, match=said):
        probe("rows.csv", **options)
    assert not [*Path(tempfile.gettempdir()).glob("lightprobe-*")]
