"""The settings with which numba compiles every kernel."""

from functools import partial
from typing import Any

import numba


def compiled(loops: Any) -> Any:
    # Sums may be reordered, so that they are vectorised, but NaN and infinity still spread.
    njit = partial(numba.njit, loops, fastmath={"reassoc", "contract"})
    try:
        return njit(cache=True)
    except RuntimeError:  # Nowhere can be written to, so each process compiles for itself.
        return njit()
