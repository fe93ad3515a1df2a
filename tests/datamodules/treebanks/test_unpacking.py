"""A treebank's archive, put where a download would have left it."""

import multiprocessing
import time
import zipfile

import pytest
from forking import needs_linux
from synthetic import SAMPLE

from datamodules.treebanks.loading import treebank_files


def leave_archive(cache, prefix):
    (path := cache / "downloads" / "ud" / "UD_Welsh-CCG.zip").parent.mkdir(parents=True)
    with zipfile.ZipFile(path, "w") as archive:
        for split in ("train", "test"):
            archive.write(SAMPLE / f"{split}.conllu", f"top/{prefix}-ud-{split}.conllu")


def test_files_with_another_prefix_than_the_short_name_are_found_again(cache):
    leave_archive(cache, "cy_older")
    first = treebank_files("cy_ccg")
    assert first["test"][0].name == "cy_older-ud-test.conllu"
    assert treebank_files("cy_ccg") == treebank_files("UD_Welsh-CCG") == first


@needs_linux
@pytest.mark.slow
def test_two_processes_that_unpack_one_archive_both_succeed(cache, monkeypatch):
    leave_archive(cache, "cy_ccg")
    read = zipfile.ZipFile.read
    monkeypatch.setattr(zipfile.ZipFile, "read", lambda *given: time.sleep(0.3) or read(*given))

    def unpack():
        [test] = treebank_files("cy_ccg")["test"]
        assert test.read_bytes() == (SAMPLE / "test.conllu").read_bytes()

    both = [multiprocessing.get_context("fork").Process(target=unpack) for _ in range(2)]
    for process in both:
        process.start()
    assert [process.join(60) or process.exitcode for process in both] == [0, 0]
