"""What reaches W&B, read from the real client's files and from its requests."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import wandb
from agreeing_lstm import config_for, write_lstm_and_table
from wandb_files import offline_runs, records

import lightprobe
from lightprobe.config.cells import load_config
from lightprobe.store.files import Cell
from lightprobe.views.wandb.sharing import run_name, shared_setting

FOLDER, ROW, LABEL = "zqfolder", "zqrow", "zqlabel"
SECRETS = (FOLDER, ROW, LABEL, "zqremote", "zqargument", "zqcode", "zqprinted")


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A config whose rows, labels and folders are secret, in a project with a secret remote."""
    (folder := tmp_path / FOLDER).mkdir()
    monkeypatch.chdir(folder)
    for name in ("NETRC", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "client" / name))
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "remote", "add", "origin", f"{tmp_path}/zqremote"], check=True)
    Path("train.py").write_text("# zqcode\n")
    monkeypatch.setenv("WANDB_PROGRAM", str(folder / "train.py"))
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    monkeypatch.setattr(sys, "argv", [str(folder / "train.py"), "zqargument"])

    write_lstm_and_table(folder, rows=200)
    table = pd.read_csv("rows.csv")
    table["text"] = f"{ROW} " + table["text"]
    classes = {name: f"{name} {LABEL}" for name in ("singular", "plural")}
    table["number"] = table["number"].map(classes)
    table.to_csv("rows.csv", index=False)
    for name in ("a", "b"):
        (folder / name).mkdir()
        table[table["number"] == classes["plural"]][:20].to_csv(f"{name}/other.csv", index=False)
    lightprobe.register_warning("quoting", lambda test: [f"{table['text'][0]} in {folder}"])

    config = config_for(folder)
    config["data"] |= {"transfer": [str(folder / name / "other.csv") for name in "ab"]}
    config["data"] |= {"cross_validate": False, "positive_class": classes["plural"]}
    config["backbone"] |= {"name": str(folder / "model.pt")}
    config["steer"] = {"answers": {classes["singular"]: " is", classes["plural"]: " are"}}
    wandb.teardown()
    yield config | {"output": str(folder / "out")}
    wandb.teardown()
    del lightprobe.config.registry.WARNINGS["quoting"]


def found_in(data):
    return [secret for secret in SECRETS if secret.encode() in data]


@pytest.mark.slow
def test_offline_runs_hold_no_text_and_no_folder(private, tmp_path):
    answers = private.pop("steer")["answers"]
    grid = {"steer.answers": [answers, dict(zip(answers, [" are", " is"], strict=True))]}
    done = lightprobe.run(private | {"grid": grid}, ["wandb.mode=offline"])
    wandb.teardown()
    assert found_in(json.dumps(done.results).encode()) == [FOLDER, ROW, LABEL]

    written = [
        path
        for top in ("out/wandb", "../client")
        for path in Path(top).rglob("*")
        if path.is_file()
    ]
    for path in written:
        found = found_in(path.read_bytes())
        if path.suffix == ".wandb":  # A record may be cut in two at the end of a block.
            found += found_in(b"".join(record.SerializeToString() for record in records(path)))
        # The client's own logs say where it keeps its files. It never sends them.
        assert found in ([], [FOLDER] if path.suffix == ".log" else []), path

    runs = {run["config"].get("cell"): run for run in offline_runs("out")}
    [table] = {path.read_text() for path in written if path.name.endswith(".table.json")}
    table = pd.DataFrame(**{key: json.loads(table)[key] for key in ("columns", "data")})
    assert table["steer.answers"].nunique() == 2
    for results in done.results:
        run, row = runs[results["id"]], table.set_index("cell").loc[results["id"]]
        assert run["config"]["data.train"] == row["data.train"] == "rows.csv"
        assert run["config"]["data.transfer"] == row["data.transfer"].split() == ["other.csv"] * 2
        assert "quoting" in run["summary"]["warnings"]
        assert row["steer.verdict"] == results["interventions"]["steer"]["verdict"]
        assert len(row.filter(regex=r"^transfer:other\.csv-\w+\.accuracy$")) == 2


@pytest.mark.slow
def test_a_server_is_sent_no_text_and_no_folder(wandb_server, private):
    requests = wandb_server.requests
    lightprobe.register_warning("quoting", lambda test: print("zqprinted") or [ROW])
    [results] = lightprobe.run(private, ["wandb.mode=auto"]).results
    wandb.teardown()
    assert not [note for note in results["notes"] if "W&B" in note]
    assert all(
        part in b"".join(requests) for part in (b"rows.csv", b"damage_bits", b"/file/config.yaml")
    )
    assert found_in(b"".join(requests)) == []

    with wandb.init(project="lightprobe"):  # Left to itself, the client does send them.
        pass
    assert {FOLDER, "zqcode"} <= set(found_in(b"".join(requests)))


@pytest.mark.parametrize(
    ("key", "value", "shared"),
    [
        ("backbone.name", "distilbert/distilgpt2", "distilbert/distilgpt2"),
        ("backbone.name", "models/tuned", "tuned"),
        ("backbone.adapter", "~/adapters/lora/", "lora"),
        ("data.transfer", ["/a b/c.csv", "en_ewt"], ["c.csv", "en_ewt"]),
        ("data.positive_class", "high-stakes", "high-stakes"),
        ("backbone.layer", "mix", "mix"),
        ("trainer.lr", 0.01, 0.01),
    ],
)
def test_names_and_numbers_stay_and_paths_lose_their_folders(
    key, value, shared, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("models/tuned").mkdir(parents=True)
    assert shared_setting(key, value) == shared


@pytest.mark.parametrize("key", ["prompt", "data.positive_class", "data.a_key_of_tomorrow"])
def test_any_other_text_goes_as_a_digest(key):
    first, second = (shared_setting(key, f"{ROW} is {word}") for word in ("one", "two"))
    assert first != second
    assert ROW not in first + second


def test_a_run_is_not_named_after_the_classes_of_a_transfer_test():
    keys = {"data.train": "a.csv", "backbone.name": "m", "data.transfer": [{f"a {LABEL}": "a.txt"}]}
    keys |= {"backbone.layer": 1}
    folder = Path(f"out/cells/transfer=_a_{LABEL}_a.txt_-12ab")
    assert run_name(Cell(load_config("table", keys), "12ab", folder, Path("out"))) == "12ab"
