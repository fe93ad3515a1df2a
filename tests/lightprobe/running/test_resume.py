"""A bank that is killed goes on from its finished fits, to the numbers of an unbroken run."""

import json
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from forking import Command, needs_linux
from lightning.pytorch import Callback, Trainer
from safetensors import safe_open
from safetensors.torch import save_file
from synthetic import QUICK, SOLVED

import lightprobe
from lightprobe.config import registry
from lightprobe.fitting.resume import SavedFits
from lightprobe.store.files import FITS
from probes import ProbeBank

STEMS = [a + b for a in "bcdfgh" for b in "aeiou"]
TABLE = "task=label data.name=null data.train=a.csv data.cross_validate=true data.folds=3"
FITS_OF_TABLE = 4  # Three folds, and the final fit to all the rows.
ALL_SCORES = "scores=[dibs,online,curve,conditional,variational] trainer.variational_epochs=2"
CASES = {
    "portions": (QUICK, f"data.limit=6 {ALL_SCORES} controls=[random] probe.dropout=0.1"),
    "pooled folds": (SOLVED, f"{TABLE} grid.backbone.layer=[0,2] text_only=false"),
    "trees": (QUICK, "task=distance data.limit=4 scores=[dibs,online]"),
    "parses": (QUICK, "task=parse data.limit=4 scores=[dibs,online]"),
    "heads in several banks": (
        QUICK,
        "backbone.kind=spelling data.name=null task=character data.positions=1 data.limit=100 "
        "data.run_folds=2 probe.hidden=8 trainer.bank_memory_gb=0.00002",
    ),
}


class KilledError(BaseException):
    pass


@pytest.fixture
def fits(quick, monkeypatch):
    """Counts the fits that start. The one after `most` of them ends the run."""
    rows = [f"{stem}{end},{end}\n" for stem in STEMS for end in ("ted", "ing")]
    Path("a.csv").write_text("text,label\n" + "".join(rows))
    state, fit = {"count": 0, "most": math.inf, "end": None}, Trainer.fit

    def counted(*arguments, **options):
        if state["count"] >= state["most"]:
            raise state["end"]() if state["end"] else KilledError
        state["count"] += 1
        return fit(*arguments, **options)

    monkeypatch.setattr(Trainer, "fit", counted)
    return state


def run(fits, base, overrides, most=math.inf):
    """The number of fits that ran."""
    fits.update(count=0, most=most)
    try:
        assert not lightprobe.run(base, overrides.split()).failures
    except KilledError:
        assert fits["count"] == most
    return fits["count"]


def stored(output):
    """Every number and file, apart from times and the folder's name."""
    files = {}
    for path in (path for path in Path(output).rglob("*") if path.is_file()):
        name = path.relative_to(output)
        if path.name == "results.json":
            results = json.loads(path.read_text())
            files[name] = {
                key: value for key, value in results.items() if key not in ("provenance", "config")
            }
            del files[name]["file_sizes"]
        elif path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                files[name] = {key: file.get_tensor(key).tolist() for key in file.keys()}  # noqa: SIM118
        elif path.suffix == ".jsonl":
            files[name] = path.read_text()
    return files


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_run_that_is_stopped_again_and_again_runs_each_fit_once(fits, case):
    base, overrides = CASES[case]
    total = run(fits, base, f"{overrides} output=unbroken")
    assert total >= 3
    counts = []
    while not list(Path("out").rglob("results.json")):
        counts.append(run(fits, base, f"{overrides} output=out", most=1))
        assert len(counts) <= total
    assert sum(counts) == total
    assert stored("out") == stored("unbroken")
    assert not list(Path().rglob(FITS))


@needs_linux
@pytest.mark.slow
def test_a_killed_process_keeps_its_folds_and_a_damaged_one_runs_again(fits):
    base, overrides = CASES["pooled folds"]
    run(fits, base, f"{overrides} output=unbroken")
    Path("base.yaml").write_text(json.dumps(base))
    fits.update(count=0, most=2, end=lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert Command(f"train --config base.yaml {overrides} output=out").wait()[0] == -signal.SIGKILL
    shutil.copytree("out", "damaged")
    kept, _ = Path("damaged").glob(f"cells/*/{FITS}/*")
    os.truncate(kept, kept.stat().st_size - 1)
    for output, count in (("out", 2), ("damaged", 3)):
        assert run(fits, base, f"{overrides} output={output}") == count
        assert stored(output) == stored("unbroken")


@pytest.mark.parametrize("base", [QUICK, SOLVED], ids=["adam", "exact"])
def test_a_run_that_is_stopped_in_or_after_its_final_fit_saves_the_same_probe(
    fits, base, monkeypatch
):
    def killed(*_):
        raise KilledError

    assert run(fits, base, f"{TABLE} output=unbroken") == FITS_OF_TABLE
    with monkeypatch.context() as patch:
        run(fits, base, f"{TABLE} output=out", most=3)
        patch.setattr(ProbeBank, "on_fit_end", killed)  # The weights are found, and not yet saved.
        run(fits, base, f"{TABLE} output=out", most=1)
    with monkeypatch.context() as patch:
        patch.setattr("lightprobe.running.job.write_cell", killed)
        assert run(fits, base, f"{TABLE} output=out", most=1) == 1
    assert run(fits, base, f"{TABLE} output=out") == 0
    assert stored("out") == stored("unbroken")


@pytest.mark.parametrize("change", ["trainer.lr=0.03", "controls=[shuffle]", "data"])
def test_fits_of_other_settings_or_data_are_not_taken(fits, change):
    overrides = f"{TABLE} output=out"
    run(fits, QUICK, overrides, most=2)
    if change == "data":
        Path("a.csv").write_text(Path("a.csv").read_text().replace("bated", "sated"))
    assert (
        run(fits, QUICK, overrides if change == "data" else f"{overrides} {change}")
        == FITS_OF_TABLE
    )
    assert not list(Path().rglob(FITS))


class Steps(Callback):
    count = 0

    def on_train_batch_end(self, *_):
        self.count += 1


class SavedSteps(Steps):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]


@pytest.mark.parametrize(("recorder", "count"), [(Steps, 4), (SavedSteps, 2)])
def test_a_plugins_callback_is_restored_or_its_fit_runs_again(fits, recorder, count, monkeypatch):
    class Counted(lightprobe.Score):
        metrics = (lightprobe.Metric("steps"),)

        def callbacks(self):
            self.recorder = recorder()
            return [self.recorder]

        def measure(self, fit):
            return [lightprobe.Outcome({"steps": self.recorder.count}) for _ in fit.probes]

    monkeypatch.setattr(registry, "SCORES", registry.SCORES.copy())
    lightprobe.register_score("counted", Counted)
    run(fits, QUICK, overrides := f"{TABLE} scores=[counted] output=out", most=2)
    assert run(fits, QUICK, overrides) == count
    assert [fold["metrics"]["steps"] for fold in lightprobe.load_results("out")["folds"]] == [3] * 3


def test_plain_data_comes_back_as_it_was_and_nothing_else_is_stored(tmp_path):
    file = SavedFits(tmp_path / FITS).next_file()
    file.save({"code": Steps()})
    assert not list((tmp_path / FITS).iterdir())
    plain = {"a": [{3: 0.1 + 0.2, (1, "b"): -math.inf}, {"flag"}, None], "tensor": "0"}
    file.save(plain | {"weights": torch.eye(2, dtype=torch.bfloat16).T})
    found = file.load()
    assert torch.equal(found.pop("weights"), torch.eye(2, dtype=torch.bfloat16))
    assert found == plain
    save_file({}, file.path, {"format": "2", "state": '{"dict": [{"tuple": ["a", 1]}]}'})
    assert file.load() == {}
    save_file({}, file.path, {"format": "3", "state": '{"dict": [{"tuple": ["a", 1]}]}'})
    assert file.load() == {"a": 1}
