"""Batched sampling and `ftrain predict` beside transformers, in turns, with the same results."""

import argparse
import json
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
import transformers

import ftrain as ft
from benchmarks.turns import median_seconds
from ftrain.backends.cpu.host import fastest_products, onednn_is_faster_and_exact

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRODUCTS = "bf16" if onednn_is_faster_and_exact() else "ieee"
"""How torch is told to use oneDNN, which stays in fp32 on these processors."""
PIPELINE = """
import json, sys, torch, transformers
run, file, size, products, order = sys.argv[1:]
torch.backends.mkldnn.matmul.fp32_precision = products
texts = [line.rsplit("\\t", 1)[0] for line in open(file, encoding="utf-8")]
places = sorted(range(len(texts)), key=lambda n: len(texts[n]) * (order == "sorted"))
found = transformers.pipeline("text-classification", run)([texts[n] for n in places], batch_size=int(size))
for _, each in sorted(zip(places, found), key=lambda pair: pair[0]):
    print(json.dumps(each))
"""


def sampling(options):
    """32 prompts of mixed length, greedy, with the prompts' time."""
    base, text = ft.pretrained(MODEL), Path(options.file).read_text()
    ids, draw = base.tokenizer.encode(text[:100_000]), random.Random(options.seed)
    prompts = [ids[(at := draw.randrange(20_000)) : at + draw.randint(8, options.longest)] for _ in range(32)]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    width = max(map(len, prompts))
    padded = torch.tensor([[0] * (width - len(each)) + each for each in prompts])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
    settings = {"attention_mask": mask, "max_new_tokens": options.tokens, "do_sample": False, "eos_token_id": None}
    (init, eager), (_, compiled) = (ft.compile(base.model, compile=each) for each in (False, True))
    state = init(weights=base)

    def ours(step):
        return [each.ids for each in ft.sample(step, state, prompts, options.tokens, 0.0, stop=())]

    contenders = {
        "transformers": lambda: theirs.generate(padded, **settings)[:, width:].tolist(),
        "transformers, our host settings": fastest_products()(lambda: contenders["transformers"]()),
        "ftrain, eager": partial(ours, eager),
        "ftrain": partial(ours, compiled),
    }
    results = {}
    timed = {name: lambda name=name: results.update({name: contenders[name]()}) for name in contenders}
    for name, seconds in median_seconds(timed, options.rounds).items():
        same = sum(map(list.__eq__, results[name], results["transformers"]))
        print(f"| {name} | {32 * options.tokens / seconds:.0f} tokens/s | {same} of 32 texts are transformers' |")


def predicting(options):
    """Whole commands, with their start-up. The file has a text and a label on each line."""
    peer = [sys.executable, "-c", PIPELINE, options.export, options.file]
    commands = {
        "ftrain predict": [sys.executable, "-m", "ftrain_cli", "predict", options.run, options.file],
        "pipeline, 8 at a time": [*peer, "8", PRODUCTS, "as given"],
        "pipeline, 32 at a time": [*peer, "32", PRODUCTS, "as given"],
        "the same, sorted by length": [*peer, "32", PRODUCTS, "sorted"],
    }
    expected = None
    for name, command in commands.items():
        started = time.perf_counter()
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        seconds, labels = time.perf_counter() - started, [json.loads(line)["label"] for line in printed.splitlines()]
        expected = expected or labels
        print(f"| {name} | {seconds:.1f} s | {sum(map(str.__eq__, labels, expected))} of {len(labels)} labels equal |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a text to take prompts from; or with --run, labelled lines")
    parser.add_argument("--run", help="a classifier's run")
    parser.add_argument("--export", help="its export")
    parser.add_argument("--longest", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=2)
    chosen = parser.parse_args()
    (predicting if chosen.run else sampling)(chosen)
