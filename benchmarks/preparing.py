"""Tokenizing beside the tokenizer alone and `datasets`; its growth with size; and a late first batch."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import cycle
from pathlib import Path
from statistics import median

import tokenizers

from benchmarks.isolated import isolated
from ftrain.data.columns import Columns
from ftrain.data.sources import Source
from ftrain.data.tokenizers import load_tokenizer
from ftrain.files.hub import model_file
from ftrain.spec.loading import spec_from
from ftrain.spec.resolving import resolve

DOCUMENT = 2000


def write_corpus(file, text, megabytes):
    documents = cycle([text[at : at + DOCUMENT] for at in range(0, len(text), DOCUMENT)])
    with file.open("w") as out:
        for _ in range(megabytes * 10**6 // DOCUMENT):
            out.write(json.dumps({"text": next(documents)}) + "\n" if file.suffix == ".jsonl" else next(documents))
    return file


def ours(file, tokenizer_file):
    tokenizer = load_tokenizer(tokenizer_file)
    with tempfile.TemporaryDirectory() as os.environ["FTRAIN_CACHE"]:
        started = time.perf_counter()
        Source(str(file), Columns()).open(tokenizer)
        return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def tokenizer_alone(file, tokenizer_file):
    """The texts are in memory, and the ids are not even looked at."""
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    texts = [json.loads(line)["text"] for line in file.read_text().splitlines()]
    started = time.perf_counter()
    for at in range(0, len(texts), 1000):
        tokenizer.encode_batch_fast(texts[at : at + 1000], add_special_tokens=False)
    return time.perf_counter() - started


def first_batch(scratch):
    with (scratch / "huge.bin").open("wb") as sparse:
        sparse.truncate(2 * 10**10)
    data = {"train": str(scratch / "huge.bin"), "seq_len": 1024}
    spec = spec_from({"out": "unused", "model": {"name": "gpt2"}, "data": data, "train": {"steps": 2 * 10**6}}, ())
    started = time.perf_counter()
    job = resolve(spec)
    _ = job.identity, job.train_batch(10**6)
    return time.perf_counter() - started


def compare(file, tokenizer, options):
    seconds = defaultdict(list)
    for _ in range(options.rounds):
        seconds["ftrain"].append(isolated(ours, file, tokenizer)[0][0])
        seconds["the tokenizer alone"] += isolated(tokenizer_alone, file, tokenizer)
        for processes in sorted({1, os.cpu_count()}):
            command = [
                options.peers_python,
                "-m",
                "benchmarks.contenders.datasets_map",
                file,
                tokenizer,
                str(processes),
            ]
            seconds[f"datasets, {processes} processes"].append(
                float(subprocess.check_output(command, stderr=subprocess.DEVNULL))
            )
    return {name: median(each) for name, each in seconds.items()}


def main(options, scratch):
    text, tokenizer = Path(options.text).read_text(), str(model_file(options.tokenizer, "tokenizer.json"))
    for size in options.megabytes:
        for name, seconds in compare(write_corpus(scratch / "a.jsonl", text, size), tokenizer, options).items():
            print(f"{size} MB of JSON Lines, {name}: {seconds:.2f} s", flush=True)
    for size in options.growth:
        took, peak = isolated(ours, write_corpus(scratch / "a.txt", text, size), tokenizer)[0]
        print(f"{size} MB of text: {took:.1f} s, {peak:.0f} MiB", flush=True)
    print(f"The batch of step 1,000,000 in 10 billion tokens: {isolated(first_batch, scratch)[0]:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file, which is repeated")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[1, 30])
    parser.add_argument("--growth", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
