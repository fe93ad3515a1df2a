"""Run an experiment: python train.py --config configs/pos_lstm.yaml [key=value ...]"""

import sys

from lightprobe.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
