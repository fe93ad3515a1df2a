"""Each warning fires on a real case of its fault, and none does on a sound run."""

import re
from pathlib import Path

import pandas as pd
import pytest
from synthetic import SAMPLE, SOLVED

import lightprobe
from lightprobe import Note
from lightprobe.store.frames import over_seeds
from lightprobe.store.study import Study
from lightprobe.views import terminal
from lightprobe.views.terminal import describe_twin, plain_console
from lightprobe.views.warnings.rules import describe_lost

SOUND = "backbone.kind=trees task=distance trainer.lr=0.05 trainer.max_epochs=60 trainer.patience=2"
SETTLED = "trainer.lr=0.1 trainer.max_epochs=60 trainer.patience=2"


def codes(results):
    return {warning["code"] for warning in results["warnings"]}


@pytest.mark.slow
def test_a_sound_run_has_no_warning(quick):
    assert codes(quick(SOUND, "controls=[random]")) == set()


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        ("backbone.init=random", {"not_above_baseline"}),
        ("backbone.init=random controls=[random]", {"not_above_baseline", "not_above_random"}),
        ("trainer.lr=0.001 trainer.max_epochs=3", {"not_converged"}),
        (f"data.test={SAMPLE}/train.conllu", {"test_in_training"}),
    ],
)
@pytest.mark.slow
def test_one_fault_in_that_run_is_named(quick, overrides, wanted):
    assert wanted <= codes(quick(SOUND, overrides)) <= wanted | {"not_above_baseline"}


def test_a_probe_that_can_memorise_words_has_low_selectivity(quick):
    overrides = f"controls=[word_type] {SETTLED} trainer.lr=0.02"
    assert "low_selectivity" in codes(quick(overrides, "backbone.init=random probe.kind=mlp"))
    rows = [f"{n}{end},{end}\n" for n in range(200) for end in ("ted", "ing")]
    Path("endings.csv").write_text("text,label\n" + "".join(rows))
    assert "low_selectivity" not in codes(quick(overrides, "task=label data.train=endings.csv"))


def test_unknown_words_are_counted_and_many_are_a_warning_of_their_own(quick):
    lines = "".join(path.read_text() for path in SAMPLE.glob("*.conllu")).splitlines()
    words = sorted({line.split("\t")[1].lower() for line in lines if "\t" in line})
    found = []
    for name, known in (("most", words[:-2]), ("half", words[::2] + words[:20])):
        Path(name).write_text("".join(f"{word} {len(word)} 1\n" for word in dict.fromkeys(known)))
        found.append(quick(f"backbone.kind=static backbone.name={name} data.max_unknown=0.9"))
    assert all("unknown words" in results["notes"][-1] for results in found)
    assert "skipped_or_replaced" not in codes(found[0]) | codes(found[1])
    assert "unknown_words" in codes(found[1]) - codes(found[0])


@pytest.mark.parametrize("folds", ["", "data.cross_validate=true data.folds=4"])
@pytest.mark.parametrize(("blank", "warns"), [(4, False), (40, True)])
def test_skipped_rows_are_a_note_until_they_are_many(solved, blank, warns, folds):
    rows = [f"{n}{end},{end}\n" for n in range(200) for end in ("ted", "ing")]
    Path("a.csv").write_text("text,label\n" + "".join(rows) + "unlabelled,\n" * blank)
    results = solved("task=label data.train=a.csv", folds)
    assert ("skipped_or_replaced" in codes(results)) == warns
    assert any(f"rows without label {blank}" in note for note in results["notes"]) != warns


def test_the_twin_is_put_in_words_only_where_the_model_clearly_beats_it(quick):
    def sentence(*overrides):
        results = quick("task=distance controls=[random]", *overrides)
        return results, describe_twin(results)

    results, text = sentence("backbone.kind=trees")
    twin = results["controls"]["random"]["metrics"]["uuas"]
    said = re.search(r"UUAS is (\S+) on the model and (\S+) on its", text).groups()
    assert [*map(float, said)] == pytest.approx([results["metrics"]["uuas"], twin], abs=0.005)
    results, text = sentence("backbone.init=random")
    assert not text
    assert "not_above_random" in codes(results)


def test_a_small_test_set_is_named_and_a_transfer_test_is_judged_too(quick):
    assert "small_test_set" in codes(quick(SOUND, "data.limit=20"))
    results = quick(f"backbone.init=random controls=[random] data.transfer=[{SAMPLE}/dev.conllu]")
    on_transfer = {w["code"] for w in results["warnings"] if w["message"].startswith("On ")}
    assert "not_above_random" in on_transfer
    [transfer] = results["other_tests"].values()
    assert transfer["controls"]["random"]["difference"]["value"] == 0
    assert "accuracy_unseen" in transfer["intervals"]


def test_a_solved_task_is_not_called_unconverged(quick):
    rows = [f"{n}{end},{end}\n" for n in range(200) for end in ("ted", "ing")]
    Path("endings.csv").write_text("text,label\n" + "".join(rows))
    results = quick("task=label data.train=endings.csv trainer.lr=0.01 trainer.max_epochs=3")
    *_, before, last = (point["dev_loss"] for point in results["curves"]["training"])
    assert last < 0.99 * before < 0.01
    assert "not_converged" not in codes(results)


@pytest.mark.slow
def test_a_long_study_shows_its_best_layers_and_their_warnings(quick, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "FEW_ROWS", 5)
    rows = [f"{n}{end},{end}\n" for n in range(200) for end in ("tas", "ins")]
    Path("a.csv").write_text("text,label\n" + "".join(rows))  # Layer 0 sees only the s.
    overrides = (
        "task=label data.train=a.csv grid.backbone.layer=all grid.data.seed=[0,1] text_only=false"
    )
    done = lightprobe.run(SOLVED, overrides.split())
    terminal.show_study(Study(done.output, done.folders), plain_console())
    shown = capsys.readouterr().out
    assert len(re.findall(r"^[01] .* 1\.00+ ", shown, re.M)) == 2
    assert "Each row is at its chosen layer" in shown
    assert "Warning" not in shown
    assert sum("not_above_baseline" in codes(cell) for cell in done.results) == 2


@pytest.mark.parametrize(
    ("lost", "warns"),
    [
        ({"test_shared_subword_words": 9}, False),
        ({"test_shared_subword_words": 900}, True),
        ({"skipped_positions": 1}, True),
        ({"rows_without_label": 40}, False),
        ({"rows_without_label": 40, "transfer:a_examples": 10}, True),
    ],
)
def test_a_loss_is_judged_against_what_it_is_a_part_of(lost, warns):
    counts = {"train_examples": 10_000, "test_words": 1000} | lost
    assert isinstance(describe_lost(counts, ["transfer:a"], ()), Note) != warns


def test_a_score_that_only_some_seeds_have_gets_no_mean():
    scores = pd.DataFrame({"dibs": [1.0, 3, 5], "dibs_bits": [None, 4, 6]})
    means = over_seeds(scores, [pd.Series(["mixed", "mixed", "new"])])
    assert means["dibs"].tolist() == [2, 5]
    assert means["dibs_bits"].isna().tolist() == [True, False]
