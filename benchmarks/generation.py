"""Greedy generation beside transformers', in turns: the same tokens, and tokens a second with the prompt's time."""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ftrain as ft
from benchmarks.turns import median_seconds
from ftrain.backends.cpu.host import fastest_products
from ftrain.generation import CachedDecoder, Sampling
from ftrain.interop.importing import open_weights


def compare(name, words, count, rounds):
    prompt = AutoTokenizer.from_pretrained(name)("Once upon a time, " * words).input_ids
    theirs, weights = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), open_weights(name)
    model, tensors = weights.config.build(), weights.tensors()
    params = ft.tree.map_with_path(lambda path, _: tensors[path].whole(), model.params)
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    eager, compiled = CachedDecoder(model, params), CachedDecoder(model, params, "inductor")
    contenders = {
        "transformers": lambda: theirs.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist(),
        "transformers, our host settings": fastest_products()(lambda: contenders["transformers"]()),
        "ftrain": lambda: list(Sampling(count).continuation(eager, prompt)),
        "ftrain --compile": lambda: list(Sampling(count).continuation(compiled, prompt)),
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
