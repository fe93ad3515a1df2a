"""What a reader sees on a report's page."""

import re

import pytest


def cell_scores(page):
    """The scores in the table of cells, each equal to any number that rounds to it."""
    table = page.partition('<section id="cells">')[2].partition("</table>")[0]
    column = re.findall(r"<button>(.*?)</button>", table).index("score")
    rows = table.partition("<tbody>")[2].split("<tr>")[1:]
    shown = [re.findall(r"<td.*?>(.*?)</td>", row)[column] for row in rows]
    return [
        pytest.approx(float(score), abs=0.5 / 10 ** len(score.partition(".")[2])) for score in shown
    ]
