import os

from lightprobe.running.cluster import WorkerContext
from lightprobe_core.progress import console


def test_a_shared_worker_keeps_nothing_of_an_earlier_studys_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(console, "quiet", console.quiet)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_PROJECT", raising=False)

    def seen(**environment):
        def look():
            return os.environ["WANDB_MODE"], os.environ.get("WANDB_PROJECT")

        return WorkerContext(tmp_path, environment, None, []).call(look)

    assert seen(WANDB_MODE="disabled", WANDB_PROJECT="first") == ("disabled", "first")
    assert seen() == ("offline", None)
