"""What the whole process shares: its memory and its environment's variables."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

Batch = TypeVar("Batch")
BATCHES_PER_RELEASE = 32


def releasing_memory(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The same batches. Now and then, freed memory goes back to the system between two.

    A loop that keeps a little of each batch leaves holes in glibc's heap which just miss fitting
    the next batch's aligned tensors. So it would grow by megabytes with every batch.
    """
    for count, batch in enumerate(batches, 1):
        yield batch
        if count % BATCHES_PER_RELEASE == 0 and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would walk a file's millions of rows again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def variables_set(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets one. Only these are put back afterwards: others may change meanwhile."""
    earlier = {name: os.environ.get(name) for name in values}
    _set(values)
    try:
        yield
    finally:
        _set(earlier)


def _set(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
