"""Reading back what an offline W&B run would sync."""

import json
import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def records(path):
    """The file is a LevelDB log after a header of its own."""
    data, at, pieces = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + HEADER : at + HEADER + size]
        at += HEADER + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    runs = []
    for path in sorted(Path(folder).rglob("run-*.wandb")):
        run = {"history": [], "summary": {}, "axes": {}, "exit_code": None, "folder": path.parent}
        for record in records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    run |= {"group": record.run.run_group, "job_type": record.run.job_type}
                    run["config"] = values(record.run.config.update)
                case "history":
                    run["history"].append(values(record.history.item))
                case "summary":
                    run["summary"] |= values(record.summary.update)
                case "metric":
                    run["axes"][record.metric.glob_name] = record.metric.step_metric
                case "exit":
                    run["exit_code"] = record.exit.exit_code
        runs.append(run)
    return runs
