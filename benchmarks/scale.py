"""One whole run on EWT, and one on ten times as much: time per word, and memory. Linux only.

python benchmarks/scale.py backbone.layer=0 trainer.max_epochs=1 "scores=[dibs]"
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from resident import peak_until_exit

from datamodules.treebanks.loading import treebank_files
from lightprobe_core.lines import read_lines

# Imports and first calls cost the same at any size, and would flatter the larger run.
TIMED_RUN = """
import sys, time, lightprobe
lightprobe.run("pos_distilgpt2", [*sys.argv[1:], "data.limit=50", sys.argv[-1] + "-warm-up"])
started = time.perf_counter()
counts = lightprobe.run("pos_distilgpt2", sys.argv[1:]).results[0]["counts"]
print(time.perf_counter() - started, sum(counts[f"{s}_words"] for s in ("train", "dev", "test")))
"""


def measure(folder: Path, copies: int) -> tuple[float, int, float]:
    """Seconds, words, and the peak of gigabytes that are not a mapped file."""
    overrides = [*sys.argv[1:], "wandb.mode=disabled"]
    for split, [path] in treebank_files("en_ewt").items():
        text = "".join(f"{line}\n" for _, line in read_lines(path))
        (folder / split).write_text(text * copies, encoding="utf-8")
        overrides.append(f"data.{split}={folder / split}")
    overrides.append(f"output={folder / 'out'}")
    environment = os.environ | {"LIGHTPROBE_CACHE": str(folder / "cache")}
    command = [sys.executable, "-c", TIMED_RUN, *overrides]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        peak = peak_until_exit(process)
        if process.returncode:
            raise SystemExit(process.returncode)
        seconds, words = process.communicate()[0].split()
    return float(seconds), int(words), peak


def main() -> None:
    per_word = []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            seconds, words, peak = measure(Path(folder), copies)
        per_word.append(seconds / words)
        each = f"{1e6 * per_word[-1]:.0f} µs each"
        print(f"{words:,} words: {seconds:.0f} s, {each}, {peak:.2f} GB")
    print(f"Time per word changes by {per_word[1] / per_word[0] - 1:+.0%}")
    if per_word[1] > 1.2 * per_word[0] or not 0 < peak <= 4:
        raise SystemExit("Over the limits, which are +20% and 4 GB.")


if __name__ == "__main__":
    main()
