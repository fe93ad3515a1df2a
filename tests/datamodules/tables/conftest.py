import csv

import pytest


@pytest.fixture
def save(tmp_path):
    """Writes a CSV file, and returns its path."""

    def write(header, rows, name="t.csv"):
        with (tmp_path / name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return tmp_path / name

    return write
