"""Real processes that start at once, because they inherit the test's imports."""

import ctypes
import io
import multiprocessing
import resource
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from lightprobe.cli import main

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's limits")


class Command:
    """Runs `lightprobe ARGUMENTS` in a child, after `prepare` has run there."""

    def __init__(self, arguments, prepare=lambda: None):
        self.reader, writer = multiprocessing.Pipe(duplex=False)

        def run():
            with redirect_stderr(io.StringIO()) as printed, redirect_stdout(io.StringIO()):
                prepare()
                status = main(arguments.split())
            writer.send(printed.getvalue()[-20_000:])
            sys.exit(status)

        self.process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
        self.process.start()

    def wait(self):
        """The exit status, and what was printed to standard error."""
        self.process.join(300)
        return self.process.exitcode, self.reader.recv() if self.process.exitcode in (0, 2) else ""


def limit(kind, amount):
    resource.setrlimit(kind, (amount, amount))


def obey_permissions():
    """Give up the capabilities by which root writes to read-only files."""
    version_3, this_process = 0x20080522, 0
    header, none = (ctypes.c_uint32 * 2)(version_3, this_process), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def cap_memory_and_time(more_bytes=1_500_000_000, cpu_seconds=30):
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit(resource.RLIMIT_AS, pages * resource.getpagesize() + more_bytes)
    limit(resource.RLIMIT_CPU, cpu_seconds)
