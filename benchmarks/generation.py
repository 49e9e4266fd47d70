"""Greedy generation beside transformers', in turns: the same tokens, and tokens a second with the prompt's time."""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftrain as ft
from benchmarks.turns import median_seconds
from ftrain.backends.cpu.host import fastest_products


def compare(name, words, count, rounds):
    prompt = AutoTokenizer.from_pretrained(name)("Once upon a time, " * words).input_ids
    theirs, weights = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ft.pretrained(name)
    (init, eager), (_, compiled) = (ft.compile(weights.model, compile=each) for each in (False, True))
    state = init(weights=weights)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    contenders = {
        "transformers": lambda: theirs.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist(),
        "transformers, our host settings": fastest_products()(lambda: contenders["transformers"]()),
        "ftrain": lambda: list(ft.generate(eager, state, prompt, count)),
        "ftrain --compile": lambda: list(ft.generate(compiled, state, prompt, count)),
    }
    expected = contenders["transformers"]()

    def checked(name):
        assert contenders[name]() == expected, name

    seconds = median_seconds({name: partial(checked, name) for name in contenders}, rounds)
    speeds = " | ".join(f"{contender} {count / each:.1f}" for contender, each in seconds.items())
    print(f"| {name}, {len(prompt)} + {count} tokens | {speeds} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.models:
        for words, count in ((2, 32), (100, 96)):
            compare(name, words, count, options.rounds)
