"""Reports on real studies: the page in a browser, the tables through LaTeX."""

import csv
import io
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from synthetic import QUICK, SpellingOracle, TreeOracle

import lightprobe
from lightprobe.cli import main
from lightprobe.store.study import Study
from lightprobe.views import drawing
from lightprobe.views.report.build import study_tables
from lightprobe.views.report.dibs_paper import agreement, quartile_of
from lightprobe.views.report.predictions import answers_of
from lightprobe.views.report.table_formats import ReportTable

ODD = ["<script>alert(1)", "=1+1", "a_b% $x^2$ & [#]"]


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if not found:
        (pytest.fail if os.environ.get("LIGHTPROBE_CI") else pytest.skip)(f"needs {names[0]}")
    return found


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Three runs into one folder: tagging by layer, trees, and spelling."""
    folder = tmp_path_factory.mktemp("study")
    lightprobe.register_backbone("trees", TreeOracle)
    lightprobe.register_backbone("spelling", SpellingOracle)
    twins = {"controls": ["random"], "scores": ["dibs", "online", "curve"]}
    spelling = {"backbone.kind": "spelling", "data.name": None, "data.run_folds": 1}
    runs = [
        twins | {"grid.backbone.name": ODD, "grid.backbone.layer": "all"},
        twins | {"task": "distance", "grid.backbone.name": ODD[:1]},
        spelling | {"grid.task": ["length", "character"], "probe.hidden": 16},
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTPROBE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for overrides in runs:
            assert not lightprobe.run(QUICK, overrides | {"output": folder}).failures
    lightprobe.write_report(folder)
    return folder


@pytest.mark.slow
def test_the_page_sorts_and_filters_with_no_error_and_no_request(study):
    from playwright.sync_api import sync_playwright

    faults, requests, address = [], [], (study / "report" / "index.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium", "google-chrome"))
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)

        def column(name):
            place = page.locator("#cells th").all_text_contents().index(name) + 1
            return page.locator(f"#cells tr:visible td:nth-child({place})").all_text_contents()

        assert set(column("model")) >= set(ODD)
        before = column("MDL online bits")
        for descending in (False, True):
            page.get_by_role("button", name="MDL online bits").click()
            bits = [float(text.replace(",", "")) for text in column("MDL online bits")[:10]]
            assert bits == sorted(bits, reverse=descending)
        assert sorted(column("MDL online bits")) == sorted(before)
        page.fill("#filter", "UPOS layer=1")
        assert (column("layer"), page.text_content("#shown")) == (["1"] * 3, "3")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 500)")
        browser.close()
    assert faults == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


@pytest.mark.slow
def test_the_tables_compile_and_names_stay_text(study, tmp_path):
    files = [*sorted((study / "report").glob("tables/*.tex")), study / "report" / "methods.tex"]
    rows = [[name, "\\input{x}~|*"] for name in [*ODD, "[1pt]", "*"]]
    body = (
        "".join(path.read_text() for path in files)
        + ReportTable("t", "%", ["_", "#"], rows).latex()
    )
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{start}\n{body}\\end{{document}}")
    command = [program("pdflatex"), "-halt-on-error", "-no-shell-escape", "paper.tex"]
    subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    text = subprocess.check_output(
        [program("pdftotext"), "paper.pdf", "-"], cwd=tmp_path, text=True
    )
    assert all(name in text for name in [*ODD[:2], "[1pt]", "b% $x", "input{x}"])


@pytest.mark.slow
def test_names_stay_text_in_csv_and_markdown(study):
    tables = study / "report" / "tables"
    models = {
        row["Model"] for row in csv.DictReader(io.StringIO((tables / "models.csv").read_text()))
    }
    assert {"'=1+1", ODD[2]} <= models
    assert r"\<script\>" in (tables / "models.md").read_text()
    assert "'=1+1" in (study / "results.csv").read_text()


@pytest.mark.slow
def test_each_figure_is_drawn_where_its_results_exist(study):
    wanted = {
        f"upos-{name}"
        for name in ("layers", "curves", "dibs-against-mdl", "confusion", "calibration")
    }
    wanted |= {"distance-curves", "distance-trees", "length-lengths", "character-positions"}
    for suffix in ("pdf", "png"):
        assert {path.stem for path in study.glob(f"report/figures/*.{suffix}")} == wanted


@pytest.mark.slow
def test_the_tables_agree_with_the_stored_results(study):
    tables = {t.name: pd.DataFrame(t.rows, columns=t.columns) for t in study_tables(Study(study))}
    cells = lightprobe.load_study(study).query("task == 'upos'")
    best = cells.loc[cells.groupby("backbone.name")["dev_loss"].idxmin()]
    shown = tables["models"].query("Task == 'upos'")
    assert shown["Layer"].tolist() == [str(layer) for layer in best["layer"]]
    assert [*map(float, shown["Random"])] == pytest.approx(
        best["control.random.accuracy"].tolist(), abs=0.0005
    )
    family = tables["families"].query("Task == 'upos'")["Score"].iloc[0]
    assert family == f"{best['accuracy'].mean():.4f} ± {best['accuracy'].std():.4f}"
    counts = tables["quartiles-1"].iloc[:, 1:].astype(int).to_numpy()
    assert (
        counts.sum()
        == cells["folder"].map(lightprobe.load_results).iloc[0]["counts"]["test_sentences"]
    )
    assert np.ptp([*counts.sum(0), *counts.sum(1)]) <= 1


@pytest.mark.slow
def test_a_partly_done_study_says_so_and_a_new_report_keeps_the_users_files(study, tmp_path):
    shutil.copytree(study, copy := tmp_path / "copy")
    for path in copy.glob("cells/*/results.json"):
        if json.loads(path.read_text())["config"]["task"] != "length":
            path.rename(path.with_name("gone"))
    (path.parent / "error.txt").write_text("Traceback\nOut of <memory>\n")
    (copy / "report" / "figures" / "mine.png").touch()
    assert main(["report", str(copy)]) == 0
    page = (copy / "report" / "index.html").read_text()
    assert "1 cells have no result yet" in page
    assert "Out of &lt;memory&gt;" in page
    assert {path.stem for path in copy.glob("report/figures/*")} == {"mine", "length-lengths"}
    assert main(["report", str(tmp_path / "nothing")]) == 2


@pytest.mark.slow
def test_labels_with_no_font_get_advice_and_capacity_gets_its_figure(quick, monkeypatch):
    monkeypatch.setattr(drawing, "CJK_FONTS", ())
    rows = [
        f"{n}{end},{name}\n" for n in range(90) for end, name in (("ted", "過去"), ("ing", "$今$"))
    ]
    Path("rows.csv").write_text("text,label\n" + "".join(rows), encoding="utf-8")
    Path("quick.yaml").write_text(json.dumps(QUICK))
    overrides = (
        "task=label data.train=rows.csv controls=[word_type] grid.probe.bottleneck=[1,4] output=out"
    )
    assert main(["train", "--config", "quick.yaml", *overrides.split()]) == 0
    assert "fonts-noto-cjk" in Path("out/report/index.html").read_text(encoding="utf-8")
    assert Path("out/report/figures/label-selectivity.pdf").is_file()


def test_agreement_is_spearmans_rho_and_its_interval_tells_signal_from_noise():
    x, noise = np.random.default_rng(1).normal(size=(2, 60))
    strong, none = (
        agreement(pd.DataFrame({"dibs": x, "online_bits": y})) for y in (x + noise / 3, noise)
    )
    assert strong.rho == pytest.approx(spearmanr(x, x + noise / 3).statistic)
    assert none.low < 0 < none.high < strong.low < strong.rho < strong.high


def test_tied_sentences_give_no_diagonal():
    random = np.random.default_rng(0)
    first, second = (quartile_of([1.0] * 2000, random) for _ in range(2))
    assert (first == second).mean() == pytest.approx(0.25, abs=0.04)
    assert quartile_of([0.9, 0.1, 0.5, 0.7], random).tolist() == [3, 0, 1, 2]


def test_changed_data_is_never_mixed_with_old(quick):
    def sweep(rows, layers):
        lines = [f"{n}{end},{end}\n" for n in range(rows) for end in ("ted", "ing")]
        Path("rows.csv").write_text("text,label\n" + "".join(lines))
        overrides = {"task": "label", "data.train": "rows.csv", "grid.backbone.layer": layers}
        return {cell["id"] for cell in lightprobe.run(QUICK, overrides | {"output": "out"}).results}

    first, second = sweep(40, [0, 1]), sweep(50, [1])
    study = Study(Path("out"))
    assert len(study.stored.outdated) == 2  # Layer 0 too, though it has not run again.
    assert {cell["id"] for cell in study.cells} == second
    sweep(40, [0, 1])
    assert {cell["id"] for cell in Study(Path("out")).cells} == first


@pytest.mark.slow
def test_kinds_inits_seeds_and_rates_are_told_apart(quick):
    lightprobe.register_backbone("trees", TreeOracle)
    overrides = {
        "output": "out",
        "controls": ["random"],
        "scores": ["dibs", "online"],
        "data.limit": 30,
    }
    grid = {"backbone.kind": ["suffix", "trees"], "backbone.layer": "all"}
    grid |= {"backbone.init_seed": [0, 1], "trainer.lr": [0.01, 0.1], "trainer.max_epochs": [1]}
    lightprobe.run(QUICK, overrides | {"grid": grid})
    study = Study(Path("out"))
    assert len(study.leading) == 2
    assert study.means.groupby("is_random")["seeds"].max().tolist() == [1, 2]
    assert (study.means["label"].str.endswith("(random)") == study.means["is_random"]).all()
    [table] = [table for table in study_tables(study) if table.name == "agreement"]
    assert [row[1] for row in table.rows] == ["trainer.lr=0.01", "trainer.lr=0.1"]


def test_models_trained_at_different_rates_are_not_ranked_together(quick):
    lightprobe.register_backbone("trees", TreeOracle)
    for kind, rate in (("suffix", 0.01), ("trees", 0.1)):
        overrides = {"output": "out", "data.limit": 30, "backbone.kind": kind, "trainer.lr": rate}
        lightprobe.run(QUICK, overrides | {"grid": {"seed": [0]}})
    assert set(Study(Path("out")).means["training"]) == {"trainer.lr=0.01", "trainer.lr=0.1"}


def test_a_long_error_is_shown_without_the_system_prompt_that_many_share():
    system = "You are a helper.\n" + "Be kind. " * 20
    texts = [f"{system}\nRequest {n}" for n in range(5)] + ["Rare. " * 30 + "\nRequest"]
    answer = {"gold": "a", "predicted": "b", "probability": 0.9}
    lines = [{"text": text, "span": [0, len(text)]} | answer for text in texts]
    *shared, rare = (answer.text for answer in answers_of(lines))
    assert shared == [f"…Request {n}" for n in range(5)]
    assert rare == texts[-1][:159] + "…"
