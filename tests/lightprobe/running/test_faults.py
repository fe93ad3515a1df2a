"""Kills, races and full disks. test_processes.py has those of workers and signals."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import pytest
from forking import Command, limit, needs_linux, obey_permissions
from synthetic import QUICK, REPOSITORY

import lightprobe
from lightprobe.store import files as store

pytestmark = needs_linux
TRAIN = "train --config base.yaml"


@pytest.fixture
def unbroken(quick, tmp_path, monkeypatch):
    """The scores of the run that each test disturbs. The test starts from an empty cache."""
    plugin = str(REPOSITORY / "tests" / "support" / "pausing_plugin.py")
    overrides = {"plugins": [plugin], "backbone": {"kind": "pausing", "name": "a"}, "output": "out"}
    Path("base.yaml").write_text(json.dumps(QUICK | overrides))
    [results] = lightprobe.run("base.yaml", ["output=unbroken"]).results
    monkeypatch.setenv("LIGHTPROBE_CACHE", str(tmp_path / "second"))
    Path("passes").unlink()
    return results["metrics"]


def rerun():
    [results] = lightprobe.run("base.yaml").results
    assert not list(Path().rglob("*.partial"))
    return results["metrics"]


@pytest.mark.parametrize("name", [store.PREDICTIONS, store.RESULTS])
@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_file_leaves_nothing_that_is_trusted(unbroken, name):
    def die_halfway():
        write = Path.write_text

        def half(path, text, **options):
            if name in path.name:
                write(path, text[: len(text) // 2], **options)
                os.kill(os.getpid(), signal.SIGKILL)
            write(path, text, **options)

        Path.write_text = half

    assert Command(TRAIN, die_halfway).wait()[0] == -signal.SIGKILL
    assert list(Path("out").glob("*.partial"))
    assert not Path("out", store.RESULTS).exists()
    assert rerun() == unbroken


@pytest.mark.slow
def test_of_two_processes_that_want_the_same_vectors_one_extracts(unbroken):
    def slowly():  # So that the other arrives while this one is at work.
        backbone = lightprobe.config.registry.BACKBONES["pausing"].target
        encode = backbone.encode
        backbone.encode = lambda *arguments: time.sleep(1) or encode(*arguments)

    both = [Command(f"{TRAIN} output={name}", slowly) for name in ("one", "two")]
    assert [command.wait()[0] for command in both] == [0, 0]
    assert len(Path("passes").read_text().splitlines()) == 3  # Once for each split.
    assert [lightprobe.load_results(name)["metrics"] for name in ("one", "two")] == [unbroken] * 2


@pytest.mark.parametrize("pattern", ["layer-*", "entry.json"])
@pytest.mark.slow
def test_a_truncated_cache_file_is_rebuilt(unbroken, pattern):
    assert Command(f"{TRAIN} --extract-only").wait()[0] == 0
    assert not Path("out").exists()
    for path in Path("second").rglob(pattern):
        os.truncate(path, path.stat().st_size // 2)
    assert rerun() == unbroken
    assert len(Path("passes").read_text().splitlines()) == 6


@pytest.mark.parametrize(("cached", "named"), [(False, "layer-1.f32"), (True, store.PREDICTIONS)])
@pytest.mark.slow
def test_a_disk_with_no_room_is_named_and_harms_no_earlier_result(unbroken, cached, named):
    """The kernel's limit on file size stands in for a full disk, which takes root to make."""
    earlier = {path: path.read_bytes() for path in Path("unbroken").iterdir()}
    if cached:
        Command(f"{TRAIN} --extract-only").wait()
    status, printed = Command(TRAIN, lambda: limit(resource.RLIMIT_FSIZE, 5000)).wait()
    assert (status, named in printed, "Traceback" in printed) == (2, True, False)
    assert not Path("out", store.RESULTS).exists()
    assert all(path.read_bytes() == content for path, content in earlier.items())
    assert rerun() == unbroken


@pytest.mark.slow
def test_a_complete_cache_on_a_read_only_disk_is_used(unbroken):
    assert Command(f"{TRAIN} --extract-only").wait()[0] == 0
    for path in [Path("second"), *Path("second").rglob("*")]:
        path.chmod(0o555)
    assert Command(TRAIN, obey_permissions).wait()[0] == 0
    assert lightprobe.load_results("out")["metrics"] == unbroken
    assert len(Path("passes").read_text().splitlines()) == 3
    status, printed = Command(f"{TRAIN} backbone.layer=0 output=other", obey_permissions).wait()
    assert (status, "Set LIGHTPROBE_CACHE" in printed) == (2, True)


@pytest.mark.slow
def test_the_demo_model_and_a_large_folder_need_no_writing_to_the_cache(quick, cache, tiny_models):
    from backbones.hf import repository
    from backbones.lstm import demo

    def fingerprints():
        obey_permissions()
        repository.REMEMBER_DIGESTS_ABOVE_BYTES = 0
        assert repository.Repository(tiny_models["gpt2"]).revision == revision
        assert demo.demo_folder().is_dir()

    revision = repository.Repository(tiny_models["gpt2"]).revision
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "_pretrain", Path.mkdir)
        demo.demo_folder()
    for path in [cache, *cache.rglob("*")]:
        path.chmod(0o555)
    assert Command("cache list", fingerprints).wait()[0] == 0


def test_under_slurm_a_stray_checkpoint_is_not_loaded(quick, monkeypatch):
    clean = quick("output=clean data.limit=20")["metrics"]
    for name, value in {"NTASKS": 1, "JOB_NAME": "study", "JOB_ID": 7, "PROCID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    Path("hpc_ckpt_1.ckpt").write_text("another program's")
    assert quick("output=out data.limit=20")["metrics"] == clean
