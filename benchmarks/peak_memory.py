"""The time and peak memory of one real run. Takes the arguments of `lightprobe train`.

python benchmarks/peak_memory.py --config substring_bert data.run_folds=1
"""

import resource
import subprocess
import sys
import time


def main() -> int:
    started = time.perf_counter()
    status = subprocess.call([sys.executable, "-m", "lightprobe", "train", *sys.argv[1:]])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"{time.perf_counter() - started:.0f} s, of which {usage.ru_utime + usage.ru_stime:.0f} s "
        f"on a CPU. Peak resident memory, mapped files included: {peak / 1e9:.2f} GB"
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
