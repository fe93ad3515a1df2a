"""lightprobe against its baselines, side by side. Run it on an idle machine.

pip install -e ".[benchmarks]"
python benchmarks/speed.py

lightprobe's side goes through its DataModules and an ordinary Trainer. Each job runs once untimed,
and the sides then take turns on the same batches. The script fails if their answers differ, or if a
median is under its floor. The limit is the speed of the job's matrix products alone, at the
machine's best measured rate. `--no-onednn` gives both sides the baselines' kernels.

The textbook probe spends much of its time in page faults for its [batch, n, n, rank] tensor, so its
time depends on what the process has allocated before.
"""

import argparse
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from statistics import median

import numpy as np
import torch
import transformers
from profiles import shares
from races import Race, Races
from timing import speed_up, timed

from backbones.devices import choose_device
from lightprobe_core.progress import console

CPU_NAME = torch.cpu.get_capabilities()["cpu_name"]
ROWS: dict[str, tuple[str, Callable[[Races], Race]]] = {
    "extraction": ("DistilGPT2 vectors of 1,000 sentences", Races.extraction),
    "bank": ("UPOS on 7 layers × 2 label sets", Races.bank),
    "rank64": ("One distance probe, rank 64", partial(Races.distance, rank=64, epochs=8)),
    "rank768": ("One distance probe, rank 768", partial(Races.distance, rank=768, epochs=1)),
    "steps": ("Test loss at every iteration", Races.every_step),
    "pairs": ("All substring pairs of a small fold", Races.pairs),
}
GOALS = {
    "extraction": [(2, 3.2), (1.6, 2.5)],
    "bank": [(4.5, 12)],
    "rank64": [(4, 15)],
    "rank768": [(22, 35)],
    "steps": [(2.5, 4)],
    "pairs": [(1.1, 1.6)],
}
"""For each rival on 2 cores: a floor, which only guards against regression, and the target."""


def product_rate(device: torch.device) -> float:
    """Operations per second in a large float32 product, by the faster of torch's kernels."""
    left, right = torch.randn(2048, 768, device=device), torch.randn(3072, 768, device=device)
    kernels = [partial(torch.nn.functional.linear, left, right)]
    if device.type == "cpu" and platform.machine() == "x86_64" and torch.backends.mkldnn.enabled:
        kernels.append(
            partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], "")
        )
    return 2 * 2048 * 768 * 3072 / min(timed(work)[0] for work in kernels for _ in range(15))


def run(row: str, races: Races, repeats: int, rate: float, profile: bool) -> list[str]:
    """Print a job's rows, and return what failed. The sides take turns, each giving one ratio."""
    title, race, failures = ROWS[row][0], ROWS[row][1](races), []
    race.ours()  # Imports, and files into the page cache, for both sides.
    seconds: dict[str, list[float]] = {name: [] for name in ("", *race.rivals)}
    gaps = dict.fromkeys(race.rivals, 0.0)
    for _ in range(repeats):
        answers = {}
        for name, side in {"": race.ours, **race.rivals}.items():
            took, answers[name] = timed(side)
            seconds[name].append(took)
        for name in race.rivals:
            gap = np.abs(np.asarray(answers[name]) - np.asarray(answers[""])).max()
            gaps[name] = np.maximum(gaps[name], gap)
    ours = median(seconds[""])
    for name, (floor, target) in zip(race.rivals, GOALS[row], strict=True):
        ratios = np.divide(seconds[name], seconds[""]).tolist()
        if not gaps[name] <= race.tolerance:
            failures.append(f"{title}: the answer of {name} differs by {gaps[name]:g}.")
        if median(ratios) < floor:
            failures.append(f"{title}: below the floor against {name}.")
        print(
            f"| {title} | {name} | {speed_up(ratios)} "
            f"| {floor} | {target} | {ours:.2f} | {race.operations / rate / ours:.0%} "
            f"| {gaps[name]:.0e} |",
            flush=True,
        )
    if profile:
        print(f"| {title} | lightprobe's profile: {shares(race.ours)} |", flush=True)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--accelerator", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--ranker-batch", type=int, help="default: the fastest, found by trial")
    parser.add_argument("--no-onednn", action="store_true", help="use the baselines' kernels")
    parser.add_argument("--profile", action="store_true", help="say where lightprobe's time goes")
    args = parser.parse_args()
    if args.no_onednn:
        torch.backends.mkldnn.enabled = False
    console.quiet = True
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    device = choose_device(args.accelerator)
    races, rate = Races(device, args.ranker_batch), product_rate(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else CPU_NAME
    print(f"{name}, {torch.get_num_threads()} threads, limit {rate / 1e9:,.0f} GFLOP/s")
    print(", ".join(f"{key} {version(key)}" for key in ("torch", "lightning", "transformers")))
    if "extraction" in args.rows:
        races.ranker_trial(8)()  # Its imports.
        sizes = [args.ranker_batch] if args.ranker_batch else (64, 32, 16, 8, 4, 2, 1)
        trials = {size: timed(races.ranker_trial(size))[0] for size in sizes}
        races.ranker_batch = min(trials, key=trials.__getitem__)
        print(f"transformer-ranker {version('transformer-ranker')}, batch {races.ranker_batch}")
    print(
        "\n| Work | Against | Speed-up | Floor | Target | Seconds | Of the limit | Answers differ |"
    )
    print("| --- " * 8 + "|")
    failures = [
        line for row in args.rows for line in run(row, races, args.repeats, rate, args.profile)
    ]
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
