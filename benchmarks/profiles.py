"""Where the time of one job goes."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.profiler import ProfilerActivity, profile

KINDS = {
    "products": {"mm", "bmm", "addmm", "_linear_pointwise"},
    "gathering": {"index_select", "addcmul"},
    "Adam": {"_fused_adam_"},
}


def shares(work: Callable[[], Any]) -> str:
    """Of the CPU's time under torch's profiler, which inflates the share of Python."""
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        started = time.perf_counter()
        work()
        whole = time.perf_counter() - started
    seconds = Counter(dict.fromkeys([*KINDS, "other tensor work"], 0.0))
    for event in recorded.key_averages():
        library, _, operation = event.key.partition("::")
        if library in ("aten", "mkldnn"):
            kind = next(
                (k for k, operations in KINDS.items() if operation in operations),
                "other tensor work",
            )
            seconds[kind] += event.self_cpu_time_total / 1e6
    seconds["Lightning, Python and files"] = whole - seconds.total()
    return ", ".join(f"{kind} {took / whole:.0%}" for kind, took in seconds.items())
