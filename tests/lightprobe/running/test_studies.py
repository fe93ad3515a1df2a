import csv
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from synthetic import QUICK, SAMPLE

import lightprobe
from backbones import UserError
from lightprobe.config.cells import load_experiment
from lightprobe.running.cluster import EXTRACTOR, visible_gpus, worker_options
from lightprobe.running.plan import make_plan
from lightprobe.running.slurm import slurm_cluster

pytestmark = pytest.mark.usefixtures("quick")
GRID = "grid.backbone.layer=all grid.seed=[0,1] output=out"


def study(overrides):
    return lightprobe.run(QUICK, overrides.split())


def plan_of(overrides):
    return make_plan(load_experiment(QUICK, overrides.split()))


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("out").rglob("results.json")}


@pytest.mark.slow
def test_layers_rates_and_twins_share_a_bank_and_match_single_runs(quick, capsys, monkeypatch):
    monkeypatch.setattr("lightprobe_core.progress.console.quiet", False)
    grid = "grid.backbone.layer=[0,2] grid.trainer.lr=[0.01,0.1] "
    grid += "grid.backbone.init=[pretrained,random]"
    done = study(f"{grid} controls=[word_type] scores=[dibs]")
    assert [results["provenance"]["cells_in_bank"] for results in done.results] == [8] * 8
    alone = quick(
        "backbone.layer=2 trainer.lr=0.1 backbone.init=random controls=[word_type] scores=[dibs]"
    )
    assert alone["id"] == done.results[-1]["id"]
    assert alone["metrics"] == pytest.approx(done.results[-1]["metrics"], abs=0.005)
    split = study(
        f"{grid} controls=[word_type] scores=[dibs] trainer.bank_memory_gb=0.0001 output=split"
    )
    banks = re.findall(r"Trained (\d+) probes", capsys.readouterr().err)
    assert banks == ["16", "2", "4", "4", "4", "4"]  # The grid, the single run, the grid in parts.
    for ours, theirs in zip(split.results, done.results, strict=True):
        assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=0.005)


def test_the_plan_extracts_each_backbone_once_and_a_dry_run_writes_nothing():
    overrides = f"{GRID} grid.task=[upos,distance] controls=[random]"
    plan = plan_of(overrides)
    assert (len(plan.cells), len(plan.jobs), plan.finished) == (12, 4, 0)
    assert [extraction.layers for extraction in plan.extractions] == [
        {0, 1, 2}
    ] * 3  # A twin per seed.
    assert [job.needs for job in plan.jobs] == [[0, 1], [0, 1], [0, 2], [0, 2]]
    assert not Path("out").exists()
    for extraction in plan.extractions:
        for part in range(3):
            extraction.run(part, 3)
    assert plan_of(overrides).extractions == []
    assert sum(file.stat().st_size for file in Path().rglob("layer-*")) == plan.disk_bytes


def test_every_cell_is_checked_before_any_runs():
    with pytest.raises(UserError, match="9 is out of range"):
        study("grid.backbone.layer=[0,9] output=out")
    with pytest.raises(UserError, match="absent"):
        study(f"grid.data.test=[{SAMPLE}/test.conllu,absent] output=out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_widened_grid_runs_only_its_new_cells():
    study(GRID)
    before = stamps()
    study(f"{GRID} grid.seed=[0,1,2] grid.trainer.lr=[0.02,0.1]")
    assert before.items() < stamps().items()
    assert (len(before), len(stamps()), len(lightprobe.load_study("out"))) == (6, 18, 18)


def test_shards_divide_the_study_and_give_its_numbers():
    whole = study(f"{GRID} output=whole").results
    assert len(study(f"{GRID} shard=1/2").results) == 3
    assert [r["metrics"] for r in study(f"{GRID} shard=0/2").results] == [
        r["metrics"] for r in whole
    ]


def test_a_failed_cell_keeps_its_error_and_stops_no_other(capsys):
    import yaml

    from lightprobe.cli import main

    Path("base.yaml").write_text(yaml.safe_dump(QUICK))
    overrides = ["grid.trainer.lr=[1e38,0.01]", "output=out"]
    assert main(["train", "--config", "base.yaml", *overrides]) == 1
    [error] = Path("out").rglob("error.txt")
    assert "diverged" in error.read_text()
    assert not error.with_name("results.json").exists()
    assert f"Failed: {error.parent}: Training diverged" in capsys.readouterr().err
    assert list(lightprobe.load_study("out")["trainer.lr"]) == [0.01]


def test_a_cause_that_fails_every_layer_is_printed_once(tiny_models, capsys):
    from lightprobe.cli import main

    shutil.copytree(tiny_models["gpt2"], "model")
    Path("model/model.safetensors").write_bytes(b"cut short")
    assert main(["probe", "model", "sample/reviews.csv", "output=out"]) == 1
    [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Failed")]
    assert f" and {len([*Path('out').rglob('error.txt')]) - 1} more: " in line


def test_the_tables_hold_each_cell_the_spread_over_seeds_and_the_best_layer_on_dev():
    study(f"{GRID} backbone.name==1+1")
    frame = lightprobe.load_study("out")
    rows, summary = (
        list(csv.DictReader(Path("out", name).read_text().splitlines()))
        for name in ("results.csv", "summary.csv")
    )
    assert [float(row["accuracy"]) for row in rows] == list(frame["accuracy"])
    assert {row["backbone.name"] for row in rows} == {"'=1+1"}
    by_layer = frame.groupby("backbone.layer")
    assert [float(row["accuracy_seed_sd"]) for row in summary] == pytest.approx(
        list(by_layer["accuracy"].std())
    )
    best = [int(row["backbone.layer"]) for row in summary if row["best_layer"] == "True"]
    assert best == [by_layer["dev_loss"].mean().idxmin()]


def test_cells_are_compared_in_pairs_and_only_on_one_test_set(quick):
    study("grid.backbone.layer=[0,2] grid.seed=[0,1] output=out trainer.max_epochs=15")
    pairs = lightprobe.compare("out", all_pairs=True).set_index(["first", "second"])
    assert len(pairs) == 6
    assert (pairs["p_corrected"] >= pairs["p"]).all()
    layers = pairs.loc["backbone.layer=0 seed=0", "backbone.layer=2 seed=0"]
    seeds = pairs.loc["backbone.layer=2 seed=0", "backbone.layer=2 seed=1"]
    assert layers["p_corrected"] < 0.05 < seeds["p_corrected"]
    assert layers["low"] < layers["difference"] < layers["high"] < 0
    quick("output=a")
    quick("output=b data.limit=20")
    with pytest.raises(UserError, match="share a task and a test set"):
        lightprobe.compare("a", "b")


@pytest.mark.parametrize(
    ("workers", "gpus", "wanted"),
    [(3, 1, "000"), (3, 2, "010"), (8, 8, "01234567"), (16, 8, "01234567" * 2)],
)
def test_workers_go_round_the_gpus_and_one_on_each_extracts(monkeypatch, workers, gpus, wanted):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    options = worker_options(workers, visible_gpus())
    assert "".join(worker["env"]["CUDA_VISIBLE_DEVICES"] for worker in options) == wanted
    assert [EXTRACTOR in worker["resources"] for worker in options] == [
        n < gpus for n in range(workers)
    ]


def test_the_users_own_choice_of_gpus_stands(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab12")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    pinned = [worker["env"]["CUDA_VISIBLE_DEVICES"] for worker in worker_options(3, visible_gpus())]
    assert pinned == ["5", "GPU-ab12", "5"]
    assert [worker["env"] for worker in worker_options(2, visible_gpus(), pin=False)] == [{}, {}]


def test_the_slurm_job_script():
    slurm = "{queue: gpu, cores: 8, memory: 32GB, walltime: 4:00:00, "
    slurm += "job_extra_directives: [--gres=gpu:1]}"
    local = "{host: 127.0.0.1, dashboard_address: '127.0.0.1:0'}"
    overrides = [f"cluster.slurm={slurm}", f"cluster.slurm.scheduler_options={local}"]
    with slurm_cluster(lightprobe.load_config("pos_lstm", overrides).cluster.slurm) as cluster:
        *directives, command = filter(None, cluster.job_script().splitlines())
    for option in ("-p gpu", "--cpus-per-task=8", "-t 4:00:00", "--gres=gpu:1"):
        assert f"#SBATCH {option}" in directives
    words = command.split()
    last = dict(zip(words, words[1:], strict=False))  # noqa: RUF007
    assert (last["--nthreads"], last["--memory-limit"], last.get("--nworkers", "1")) == (
        "1",
        "0",
        "1",
    )


def summary():
    return pd.read_csv("out/summary.csv")


def test_a_study_resumed_with_less_memory_still_averages_all_its_seeds():
    study("grid.seed=[0] output=out")
    study("grid.seed=[0,1] trainer.bank_memory_gb=1 output=out")
    assert summary()["seeds"].tolist() == [2]


def test_several_twins_of_one_model_are_not_several_seeds_of_it():
    study("controls=[random] grid.backbone.init_seed=[0,1] output=out")
    [row] = summary().to_dict("records")
    assert row["seeds"] == 1
    assert pd.isna(row["accuracy_seed_sd"])
    assert row["control.random.accuracy_seed_sd"] > 0


def test_a_run_reads_its_data_once(quick, monkeypatch):
    from lightprobe.tasks import base as treebank

    calls, load = [], treebank.load_treebank
    monkeypatch.setattr(treebank, "load_treebank", lambda *a, **k: calls.append(1) or load(*a, **k))
    quick("controls=[random]")
    assert len(calls) == 1
