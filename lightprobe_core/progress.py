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
    """Bars to use as a context manager. Descriptions are plain text, never markup.

    On a screen they vanish once done, and leave it to the answer. A log keeps them.
    """
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=console.is_terminal or console.is_jupyter,
        refresh_per_second=2,
    )
