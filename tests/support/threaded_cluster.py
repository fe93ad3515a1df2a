"""A real scheduler and worker in this process. Jobs reach it pickled, with nothing read yet."""

from contextlib import contextmanager

from distributed import LocalCluster

from lightprobe_core.progress import console


@contextmanager
def threaded_cluster(workers=1, **options):
    local = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    quiet = console.quiet
    try:
        with LocalCluster(
            n_workers=workers,
            processes=False,
            threads_per_worker=1,
            memory_limit=0,
            scheduler_kwargs={"dashboard": False},
            **local | options,
        ) as cluster:
            yield cluster
    finally:
        console.quiet = quiet
