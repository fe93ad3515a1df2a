"""Digests, atomic writes and format versions."""

from pathlib import Path

import pytest

from lightprobe_core.errors import UserError
from lightprobe_core.storage import (
    atomic_write,
    cache_folder,
    check_format,
    file_digest,
    value_digest,
)


def test_the_cache_folder(cache, monkeypatch):
    assert cache_folder() == cache
    monkeypatch.setenv("LIGHTPROBE_CACHE", "~/vectors")
    assert cache_folder() == Path.home() / "vectors"
    monkeypatch.delenv("LIGHTPROBE_CACHE")
    assert "lightprobe" in cache_folder().parts


def test_digests(tmp_path):
    (tmp_path / "file").write_bytes(b"abc")
    assert file_digest(tmp_path / "file").startswith("ba7816bf8f01cfea")  # SHA-256's own example.
    assert value_digest({"a": 1, "b": 2}) == value_digest({"b": 2, "a": 1})
    assert value_digest(["a b", "c"]) != value_digest(["a", "b c"])


def write(path, is_folder, text, fails=False):
    with atomic_write(path) as partial:
        if is_folder:
            partial.mkdir()
        (partial / "part" if is_folder else partial).write_text(text)
        if fails:
            raise KeyboardInterrupt


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_write_lands_whole_or_not_at_all(tmp_path, is_folder):
    path = tmp_path / "new" / "target"
    write(path, is_folder, "first")
    with pytest.raises(KeyboardInterrupt):
        write(path, is_folder, "second", fails=True)
    assert list(path.parent.iterdir()) == [path]
    assert (path / "part" if is_folder else path).read_text() == "first"


@pytest.mark.parametrize("found", [0, 3, "1", None])
def test_unknown_formats_are_refused(found):
    for known in (1, 2):
        check_format(Path("file"), known, newest=2)
    with pytest.raises(UserError, match=f"file has format {found}, .* up to 2"):
        check_format(Path("file"), found, newest=2)
