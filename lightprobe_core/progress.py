"""The progress bars of every long step, on standard error."""

from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from lightprobe_core.escapes import TextConsole

console = TextConsole(stderr=True, markup=False, highlight=False, emoji=False)


def progress_bars() -> Progress:
    """Bars to use as a context manager. Descriptions are plain text, never markup."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        refresh_per_second=2,
    )
