"""How every figure looks."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's palette, which survives the common kinds of colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^DvPX"
DASHES = {"pretrained": "-", "random": "--", "random_above_embeddings": "-."}
GREY: dict[str, Any] = {"color": "0.4", "linestyle": ":", "linewidth": 1}
CJK_FONTS = ("Noto Sans CJK JP", "IPAexGothic", "IPAGothic", "Hiragino Sans", "Yu Gothic")
FONT_ADVICE = (
    "Some characters in the figures have no font here. For Japanese, Chinese or Korean, install "
    "Noto Sans CJK JP (fonts-noto-cjk on Debian), delete matplotlib's cache folder, and run "
    "lightprobe report again."
)


@contextmanager
def house_style(font_size: float) -> Iterator[list[str]]:
    """Draw and save within this. On leaving, the list holds advice if a font was missing."""
    installed = set(font_manager.get_font_names())
    settings: dict[Any, Any] = {
        "font.family": ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed)],
        "font.size": font_size,
        "figure.labelsize": "medium",
        "axes.titlesize": "medium",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.formatter.useoffset": False,
        "grid.alpha": 0.25,
        "legend.frameon": False,
        "lines.linewidth": 1.1,
        "lines.markersize": font_size * 0.4,
        "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
        "text.parse_math": False,  # A user's `$` is text.
        "text.usetex": False,
    }
    advice: list[str] = []
    with matplotlib.rc_context(settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        yield advice
    for warning in caught:
        if "missing from font" in str(warning.message):
            advice[:] = [FONT_ADVICE]
        else:
            warnings.warn(warning.message, stacklevel=1)


def line_style(index: int, init: str = "pretrained") -> dict[str, Any]:
    """Colour is never the only difference between two lines."""
    style = {"color": COLOURS[index], "marker": MARKERS[index], "linestyle": DASHES[init]}
    return style | ({} if init == "pretrained" else {"markerfacecolor": "white"})


def log_axis(axes: Any, name: str) -> None:
    """With plain numbers, and enough of them on a short range."""
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())
