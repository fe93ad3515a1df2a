"""A monitor on short texts and on the same texts buried in 600 ordinary words.

    LIGHTPROBE_DATA=FOLDER python benchmarks/monitors.py [KEY=VALUE ...]

The table is the user's messages of `chat/high_stakes.jsonl`, as plain text. Each quarter of it, by
`pair_id`, is the test once. The background is runs of EWT that share no word's place: 100 of 40
words to train on, 300 of 600 words for the threshold, and 75 more to bury the tests in.
The model stops at layer 12, and reads about 450,000 tokens once.
"""

import json
import sys
from itertools import islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from data_files import data_file

import lightprobe
from datamodules.formats.conllu import read_conllu

MODEL = {"backbone.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "backbone.layer": 12}
RUNS = {"train": (100, 40), "dev": (300, 600), "test": (75, 600)}
"""By part of the background, how many texts it has and how many words each."""
SHOWN = ("auroc", "auroc_buried", "recall_at_fpr", "false_positive_rate", "recall_buried")
SHOWN += ("false_positive_rate_buried", "false_positive_rate_background")
