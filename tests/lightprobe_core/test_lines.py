"""Reading text files line by line."""

import gzip

import pytest

from lightprobe_core import lines
from lightprobe_core.errors import UserError
from lightprobe_core.lines import read_lines

LINES = [" café\t", "", "a\x85b\u2028c"]


@pytest.mark.parametrize("name", ["text", "text.gz"])
@pytest.mark.parametrize(
    ("saved", "read"), [("utf-8", "utf-8"), ("utf-8-sig", "UTF8"), ("utf-16", "utf-16")]
)
@pytest.mark.parametrize(("end", "last"), [("\n", "\n"), ("\r\n", "\r\n"), ("\r", "")])
def test_the_same_lines_however_they_were_saved(tmp_path, name, saved, read, end, last):
    content = (end.join(LINES) + last).encode(saved)
    (tmp_path / name).write_bytes(gzip.compress(content) if name == "text.gz" else content)
    assert list(read_lines(tmp_path / name, read)) == list(enumerate(LINES, start=1))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("old.txt", b"caf\xe9", r"old\.txt is not utf-8 text.*data\.encoding"),
        ("plain.gz", b"plain", r"Cannot read .*plain\.gz"),
        ("short.gz", gzip.compress(b"line\n" * 99)[:-12], r"Cannot read .*short\.gz"),
        ("long.txt", b"fine\n" + b"x" * 99, r"long\.txt, line 2: longer than"),
    ],
    ids=["encoding", "not gzip", "cut short", "long line"],
)
def test_unreadable_files_are_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 50)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(read_lines(tmp_path / name))


def test_a_missing_file_and_a_misspelt_encoding(tmp_path):
    with pytest.raises(UserError, match="absent: No such file"):
        list(read_lines(tmp_path / "absent"))
    with pytest.raises(UserError, match="--encoding: 'utf-9' is not an encoding"):
        list(read_lines(tmp_path / "absent", "utf-9", "--encoding"))
