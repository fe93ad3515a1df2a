"""Computing a shared opening once, and an attention probe's memory. Use an idle machine.

LIGHTPROBE_DATA=folder python benchmarks/chats.py openings
python benchmarks/chats.py memory

The folder holds chat/high_stakes.jsonl. `memory` runs a tiny random model on made-up chats.
"""

import argparse
import json
import os
import random
import tempfile
import threading
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from data_files import data_file
from resident import LOOK_SECONDS, unmapped_gigabytes
from timing import speed_up

import lightprobe
from backbones import HuggingFaceBackbone
from backbones.conversation import Conversation
from backbones.devices import choose_device
from backbones.hf import forward
from datamodules.tables.locating import Locator
from datamodules.tables.rows import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 2.5
MOST_GB = 4


def openings(count: int, repeats: int) -> None:
    """Real requests, after one system prompt that is three times as long as the rest."""
    lines = data_file("chat/high_stakes.jsonl").read_text("utf-8")
    chats = [json.loads(json.loads(line)["inputs"]) for line in lines.splitlines()]
    backbone, device = HuggingFaceBackbone(MODEL), choose_device()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rests = [len(tokenizer.encode(chat[-1]["content"])) + 2 for chat in chats[:count]]
    prompts = tokenizer.encode(" ".join(chat[0]["content"] for chat in chats[:100:2]))
    system = {"role": "system", "content": tokenizer.decode(prompts[: 3 * sum(rests) // count - 8])}
    rows = [
        Row("", (0, 0), "", "", chat=Conversation([system, chat[-1]])) for chat in chats[:count]
    ]
    texts = Locator(backbone, tokens="user").locate(rows).texts
    tokens = [text.tokens for text in texts if text.tokens]
    share = sum(text.of_words[0][0] for text in tokens) / sum(len(text.ids) for text in tokens)

    def timed(worth_sharing: float) -> tuple[float, torch.Tensor]:
        started, vectors = time.perf_counter(), torch.empty(len(texts), 31, 576)
        with patch.object(forward, "WORTH_SHARING", worth_sharing):
            for batch in backbone.encode(texts, range(31), device):
                vectors[list(batch.indices)] = torch.stack([*batch.vectors.values()], 1).cpu()
        return time.perf_counter() - started, vectors

    list(backbone.encode(texts[:2], [30], device))  # Loads the model.
    turns = [(timed(forward.WORTH_SHARING), timed(0)) for _ in range(repeats)]
    ratios = [plain[0] / shared[0] for shared, plain in turns]
    (seconds, found), (_, expected) = turns[0]
    gap = float(((found - expected).abs().amax(-1) / expected.abs().amax(-1)).max())
    print(
        f"{len(texts)} chats, {share:.0%} of whose tokens are the opening: {speed_up(ratios)}, "
        f"target {TARGET}, {seconds:.1f} s. Vectors differ by {gap:.0e} of their largest entry."
    )
    if gap > forward.ROUNDING:
        raise SystemExit("The vectors differ.")


def memory(count: int, length: int) -> None:
    """One word of each chat decides its label. Linux only, since it reads /proc."""
    peak, tokenizer = [0.0], transformers.AutoTokenizer.from_pretrained(MODEL)

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], unmapped_gigabytes())
            time.sleep(LOOK_SECONDS)

    threading.Thread(target=watch, daemon=True).start()
    spelt = tokenizer.batch_decode(np.arange(1000, 9000)[:, None])
    words = [token for token in spelt if token[0] == " " and token[1:].isalpha()]
    generator, sizes = random.Random(0), {"num_attention_heads": 1, "intermediate_size": 64}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIGHTPROBE_CACHE"] = folder
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), hidden_size=64, num_hidden_layers=1, **sizes
        )
        torch.manual_seed(0)
        transformers.LlamaModel(config).save_pretrained(model := Path(folder, "model"))
        tokenizer.save_pretrained(model)
        with Path(folder, "chats.jsonl").open("w") as file:
            for index in range(count):
                content = generator.choices(words[2:], k=length - 1)
                content.insert(generator.randrange(length), words[index % 2])
                chat = [{"role": "user", "content": "".join(content).strip()}]
                print(json.dumps({"text": chat, "label": index % 2}), file=file)
        keys = {"data.train": file.name, "backbone.name": model, "data.tokens": "user"}
        keys |= {"wandb.mode": "disabled"}
        steps = {"trainer.lr": 0.01, "trainer.max_epochs": 4, "output": Path(folder, "attention")}
        [attention] = lightprobe.run(
            "monitor", keys | steps | {"probe.kind": "attention", "probe.weight_decay": 0}
        ).results
        of_mean = {"backbone.layer": -1, "text_only": False, "output": Path(folder, "mean")}
        [mean] = lightprobe.run("table", keys | of_mean).results
    print(
        f"{count:,} chats of {length} tokens: {peak[0]:.2f} GB apart from mapped files. AUROC is "
        f"{attention['metrics']['auroc']:.3f} with attention, and {mean['metrics']['auroc']:.3f} "
        "with the mean."
    )
    if not 0 < peak[0] <= MOST_GB:
        raise SystemExit(f"That is over {MOST_GB} GB, or could not be measured.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["openings", "memory"])
    parser.add_argument("--chats", type=int, help="default: 150, or 10,000 for memory")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.what == "openings":
        openings(args.chats or 150, args.repeats)
    else:
        memory(args.chats or 10_000, 500)


if __name__ == "__main__":
    main()
