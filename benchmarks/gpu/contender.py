"""One way to train one job, in a process of its own: `python -m benchmarks.gpu.contender JOB WAY`.

It says "ready" when it is warm, waits for a line on standard input, and answers with its figures as JSON.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from statistics import median

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ftrain as ft
from benchmarks.gpu import plain
from benchmarks.gpu.jobs import JOBS, SPECS
from ftrain.launch.tasks import Task, run
from ftrain.spec.loading import load_spec

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Enough for each of the batches to be captured.
_BATCHES, _WARM_UP = 2, 8
_ROUND_SECONDS = 0.5


def ours(job):
    init, step = ft.compile(job.model(), job.optimizer(), donate=True, **job.options)
    states = [init()]

    def train(batch):
        states.append(step(states.pop(), batch))
        return states[0].metrics["loss"]

    return train


def plain_peer(job, way):
    """By blocks, which is quick to compile; whole; or whole and as CUDA graphs."""
    with torch.device(DEVICE):
        model = plain.Model(job)
    if way == "plain":
        for part in (*model.blocks, model.head):
            part.compile()
    else:
        model.compile(mode="reduce-overhead" if way == "plain-graphs" else None)
    return _loop(job, model.parameters(), model)


def transformers_peer(job, way):
    """With Liger's kernels, or with compiled blocks and loss. Its rows attend across examples."""
    import transformers

    c = job.config
    if way == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    sizes = {"hidden_size": c.width, "intermediate_size": c.ffn_size, "num_hidden_layers": c.layers}
    heads = {"num_attention_heads": c.heads, "num_key_value_heads": c.kv_head_count}
    config = transformers.LlamaConfig(vocab_size=c.vocab, tie_word_embeddings=c.tie, use_cache=False, **sizes, **heads)
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(config)
    if job.lora_rank:
        import peft

        adapter = peft.LoraConfig(r=job.lora_rank, lora_alpha=job.lora_rank, target_modules="all-linear")
        peft.get_peft_model(model.bfloat16(), adapter)
    model.train()
    if way == "liger":
        return _loop(job, model.parameters(), lambda tokens, targets: model(tokens, labels=targets).loss)
    head = plain.Head(torch.nn.Identity(), model.lm_head.weight)
    for part in (*model.model.layers, head):
        part.compile()
    return _loop(job, model.parameters(), lambda tokens, targets: head(model.model(tokens)[0], targets))


def _loop(job, parameters, loss_of):
    trained = [each for each in parameters if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    kernels = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]

    def train(batch):
        torch.compiler.cudagraph_mark_step_begin()
        on_device = (batch[name].to(DEVICE, non_blocking=True) for name in ("tokens", "targets"))
        for tokens, targets in zip(*(x.split(job.microbatch) for x in on_device), strict=True):
            with torch.autocast(DEVICE, torch.bfloat16), sdpa_kernel(kernels, set_priority=True):
                loss = loss_of(tokens, targets)
            (loss * (job.microbatch / job.rows)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train


def take_turn():
    """Until it has answered, the card and the cores are this process's alone."""
    torch.get_device_module(DEVICE).synchronize()
    print("ready", flush=True)
    sys.stdin.readline()


def after_step(state, facts):
    """A spec's hook."""
    if state.step == 1:
        os.environ["FIRST_STEP_AT"] = str(time.time())
    if state.step == _WARM_UP:
        take_turn()


def through_a_spec(name, overrides):
    """The median of the steps' own times in the run's log, so with its data and its logging."""
    spec, steps = SPECS[name]
    with tempfile.TemporaryDirectory() as out:
        hook = "hooks.step=benchmarks.gpu.contender:after_step"
        settings = [f"out={out}", f"train.stop_at={_WARM_UP + 2 + steps}", "eval.rows=1", hook, *overrides]
        run(lambda: (load_spec(spec, settings), Task()))
        lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if "loss" in line]
    timed = median(line["tokens_per_second"] for line in lines[_WARM_UP + 2 :])
    return timed, [lines[0]["loss"], lines[-1]["loss"]], float(os.environ["FIRST_STEP_AT"])


def through_a_loop(job, way):
    train = ours(job) if way == "ours" else (plain_peer if way.startswith("plain") else transformers_peer)(job, way)
    batches = [job.batch(seed) for seed in range(_BATCHES)]
    batches = cycle(ft.tree.map(torch.Tensor.pin_memory, batches) if DEVICE == "cuda" else batches)
    losses = [float(train(next(batches))) for _ in range(_WARM_UP)]
    ready = time.time()

    def seconds_a_step(steps):
        started = time.perf_counter()
        for _ in range(steps):
            loss = train(next(batches))
        losses.append(float(loss))
        torch.get_device_module(DEVICE).synchronize()
        return (time.perf_counter() - started) / steps

    take_turn()
    steps = max(2, round(_ROUND_SECONDS / seconds_a_step(2)))
    return job.rows * job.length / median(seconds_a_step(steps) for _ in range(3)), [losses[0], losses[-1]], ready


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("way")
    options, started = parser.parse_args(), time.time()
    job, overrides = JOBS[options.job], []
    if DEVICE == "cpu":
        # A rehearsal, in miniature.
        sizes = {"layers": 1, "width": 32, "heads": 4, "ffn": 64, "vocab": 300}
        kept = {"kv_heads": 2} if "kv_heads" in job.sizes else {}
        job = replace(job, sizes=sizes | kept, rows=2, length=16)
        overrides = [f"model.{key}={size}" for key, size in sizes.items()] + ["data.seq_len=16", "train.batch=2"]
    by_spec = options.way == "run"
    speed, losses, ready = through_a_spec(options.job, overrides) if by_spec else through_a_loop(job, options.way)
    gib = torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else 0
    print(json.dumps({"tokens_per_second": speed, "losses": losses, "ready": ready - started, "gib": gib}), flush=True)


if __name__ == "__main__":
    main()
