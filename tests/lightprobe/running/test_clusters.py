"""Clusters that refuse, stall or lose their workers. All are bound to the loopback interface."""

import os
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import Client
from forking import needs_linux
from synthetic import QUICK, REPOSITORY
from threaded_cluster import threaded_cluster

import lightprobe
from backbones import UserError
from lightprobe.running import cluster as clusters
from lightprobe.running import slurm
from lightprobe.running.job import Job
from lightprobe_core.progress import console

pytestmark = [needs_linux, pytest.mark.usefixtures("quick")]
SUPPORT = REPOSITORY / "tests" / "support"
STUDY = QUICK | {
    "plugins": [str(SUPPORT / "pausing_plugin.py")],
    "backbone": {"kind": "pausing", "name": "a"},
    "probe": {"kind": "pausing"},
    "data": {"name": "sample", "limit": 15},
    "grid": {"seed": [0, 1]},
    "output": "out",
}
LOCAL = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
OPTIONS = {"cores": 1, "memory": "1GB", "scheduler_options": LOCAL, "nanny": False}
OPTIONS |= {
    "worker_extra_args": ["--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"]
}
HAS_SLURM = shutil.which("sbatch")


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(clusters, "WAKE_SECONDS", 0.1)
    monkeypatch.setattr(clusters, "LOOK_SECONDS", 0.1)
    monkeypatch.setattr(console, "quiet", False)
    monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}:{SUPPORT}")


@pytest.fixture
def states(tmp_path, monkeypatch):
    """Puts stand-ins for SLURM's commands on the path, and lists the states of their jobs."""
    for folder in ("bin", "queue"):
        (tmp_path / folder).mkdir()
    for name in ("sbatch", "squeue", "scancel"):
        (tmp_path / "bin" / name).symlink_to(SUPPORT / "stand_in_slurm.sh")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return lambda: [
        path.read_text().split("|")[0] for path in sorted(Path("queue").glob("*.state"))
    ]


def on_slurm(workers=1, **options):
    return lightprobe.run(STUDY | {"workers": workers, "cluster": {"slurm": OPTIONS | options}})


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def numbers(done):
    return [results["metrics"] for results in done.results]


def test_a_refusal_ends_the_study_with_slurms_message(states):
    Path("refuse").write_text("0")
    with pytest.raises(UserError, match=r"cluster\.slurm: .*Invalid partition name specified"):
        on_slurm()


def test_a_host_without_slurm_says_so(monkeypatch):
    monkeypatch.setenv("PATH", "nowhere")
    with pytest.raises(UserError, match="There is no sbatch"):
        on_slurm()


def test_a_wait_is_explained_and_one_that_cannot_end_is_given_up(states, capsys, monkeypatch):
    Path("refuse").write_text("1")
    Path("pending").write_text("Resources")
    poll = slurm.SlurmJobs.poll

    def then_for_good(*arguments):
        poll(*arguments)
        Path("queue/1.state").write_text("PENDING|PartitionTimeLimit")

    monkeypatch.setattr(slurm.SlurmJobs, "poll", then_for_good)
    with pytest.raises(UserError, match=r"will not start .*PENDING \(PartitionTimeLimit\)"):
        on_slurm(workers=2)
    printed = capsys.readouterr().err
    assert "goes on with 1 of 2 jobs" in printed
    assert "PENDING (Resources)" in printed
    assert states() == ["CANCELLED"]


def test_jobs_that_fail_at_once_end_the_study_with_their_log(states):
    with pytest.raises(UserError, match=r"job 2 ended as FAILED.*/no/python: No such file"):
        on_slurm(python="/no/python")
    assert states() == ["FAILED"] * 2


def test_a_queue_that_cannot_be_read_is_not_waited_for(states, monkeypatch):
    monkeypatch.setattr(slurm, "MAX_BLIND_SECONDS", 0.3)
    Path("pending").write_text("None")
    Path("down").touch()
    with pytest.raises(UserError, match=r"no worker.*Unable to contact slurm controller"):
        on_slurm()


def test_jobs_are_replaced_for_as_long_as_they_get_work_done(states):
    Path("pending").write_text("None")
    with slurm.slurm_cluster(OPTIONS) as cluster:
        jobs = slurm.SlurmJobs(cluster)
        jobs.start(2, progress=0)
        for progress in (1, 2, 3, 3):
            subprocess.run(["scancel", *jobs.live], env=os.environ | {"STATE": "TIMEOUT"})
            jobs.poll(progress, tasks=1, workers=0)
            assert len(jobs.live) == 1  # One task needs no more.
        subprocess.run(["scancel", *jobs.live], env=os.environ | {"STATE": "TIMEOUT"})
        with pytest.raises(UserError, match=r"no job is left.*job 6 ended as TIMEOUT"):
            jobs.poll(3, tasks=1, workers=0)


def outlives_its_first_job(end_job, capsys):
    """Ends the first job in the middle of the second bank. Returns what the study printed."""
    unbroken = numbers(lightprobe.run(STUDY, ["output=unbroken"]))
    Path("pause-training-1").touch()
    threading.Thread(
        target=lambda: wait_for(Path("paused-training-1").exists) or end_job(), daemon=True
    ).start()
    assert numbers(on_slurm(walltime="00:01:00")) == unbroken
    return capsys.readouterr().err


@pytest.mark.slow
def test_a_worker_that_reaches_its_time_limit_is_replaced(states, capsys):
    def time_out():
        subprocess.run(["scancel", "1"], env=os.environ | {"STATE": "TIMEOUT"})

    assert "job 1 ended as TIMEOUT" in outlives_its_first_job(time_out, capsys)
    assert states() == ["TIMEOUT", "CANCELLED"]


@pytest.mark.skipif(not HAS_SLURM, reason="needs a SLURM cluster of this host alone")
@pytest.mark.slow
def test_on_a_real_slurm_cluster(capsys, monkeypatch):
    nodes = subprocess.run(["sinfo", "-hN", "-o", "%o"], capture_output=True, text=True).stdout
    if set(nodes.split()) != {"127.0.0.1"}:
        pytest.skip("needs a SLURM cluster whose one node is 127.0.0.1")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 1)
    with pytest.raises(UserError, match=r"(?i)invalid partition"):
        on_slurm(queue="absent")
    assert "DUE TO TIME LIMIT" in outlives_its_first_job(lambda: None, capsys)


@pytest.mark.slow
def test_a_bank_goes_on_through_more_deaths_than_dask_allows_while_it_keeps_fits(monkeypatch):
    from distributed import KilledWorker

    from lightprobe.fitting.resume import FitFile

    overrides, save = ["grid.seed=[0]", "scores=[online]", "data.limit=6"], FitFile.save
    unbroken = numbers(lightprobe.run(STUDY, [*overrides, "output=unbroken"]))

    def die(*arguments):
        raise KilledWorker("bank", SimpleNamespace(address="gone"), 3)

    with threaded_cluster() as cluster:
        overrides += [f"cluster.address={cluster.scheduler_address}"]
        monkeypatch.setattr(FitFile, "save", die)
        [error] = lightprobe.run(STUDY, overrides).failures.values()
        assert "died before a fit ended" in error
        monkeypatch.setattr(FitFile, "save", lambda *arguments: save(*arguments) or die())
        assert numbers(lightprobe.run(STUDY, overrides)) == unbroken


def test_a_scheduler_without_workers_is_not_waited_for_in_silence(capsys):
    with threaded_cluster(workers=0) as cluster, ThreadPoolExecutor() as pool:
        study = pool.submit(lightprobe.run, STUDY, [f"cluster.address={cluster.scheduler_address}"])
        try:
            wait_for(lambda: "Waiting for a worker" in capsys.readouterr().err or study.done())
            assert not study.done()
        finally:
            cluster.scale(1)
        assert len(study.result().results) == 2


def test_prompt_jobs_go_only_to_the_worker_that_may_load_a_model(tiny_models, monkeypatch):
    from distributed import get_worker

    def run(job):
        time.sleep(0.1)
        return {cell.id: f"on {get_worker().name}" for cell in job.cells}

    monkeypatch.setattr(Job, "run", run)
    Path("words.txt").write_text("cat\nhorse\n")
    overrides = {"task": "length_prompt", "data.words": "words.txt", "grid.seed": [0, 1, 2, 3]}
    overrides |= {"backbone.name": tiny_models["gpt2"], "output": "out", "wandb.mode": "disabled"}
    with threaded_cluster(workers=2) as cluster:
        cluster.sync(cluster.workers[1].set_resources, **{clusters.EXTRACTOR: 1})
        done = lightprobe.run(overrides | {"cluster.address": cluster.scheduler_address})
    assert [*done.failures.values()] == ["on 1"] * 4


@pytest.mark.slow
def test_a_worker_is_on_its_gpu_before_it_imports_anything(monkeypatch):
    def at_birth():
        variables = Path("/proc/self/environ").read_text().split("\0")
        return [line for line in variables if line.startswith("CUDA_VISIBLE_DEVICES=")]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with (
        clusters._local_cluster(clusters.worker_options(2, ["4", "5"])) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        assert sorted(client.run(at_birth).values()) == [
            [f"CUDA_VISIBLE_DEVICES={gpu}"] for gpu in "45"
        ]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5"
