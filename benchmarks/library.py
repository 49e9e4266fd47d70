"""The library beside `ftrain run`, the cost of logging, the example ViT beside stock PyTorch, and twenty models."""

import argparse
import gc
import json
import runpy
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from statistics import mean, median
from unittest import mock

import psutil
import torch
import torch.nn.functional as F
from torch import nn

import ftrain as ft
from benchmarks.turns import median_seconds, seconds_of
from ftrain.backends.cpu.host import fastest_products, return_freed_memory
from ftrain.spec.loading import load_spec
from ftrain.spec.resolving import resolve
from ftrain.trainer import loop
from tests.support.runs import NoSignals

TINY, STEPS = "specs/tiny.toml", 200


def command(*settings):
    """`ftrain run`'s loop, logging every step. After each of its steps, the library takes one of its own."""
    recipe, timed, read_meter = ft.from_spec(TINY, donate=True), defaultdict(list), loop._Loop._read_meter
    state, batches = recipe.init(), recipe.batches()

    def library_step():
        nonlocal state
        state = recipe.step(state, next(batches))
        float(state.metrics["loss"])

    def logged(self, drain=False):
        timed["logging"].append(seconds_of(read_meter, self, drain))
        with self.meter.paused():
            timed["library"].append(seconds_of(library_step))

    with tempfile.TemporaryDirectory() as out, mock.patch.object(loop._Loop, "_read_meter", logged):
        with Path(out, "screen").open("w") as screen, redirect_stdout(screen):
            overrides = [f"out={out}/run", f"train.steps={STEPS}", "log.every=1", "eval.rows=1", *settings]
            loop.train(resolve(load_spec(TINY, overrides)), NoSignals())
        lines = [
            line for line in map(json.loads, Path(out, "run/metrics.jsonl").read_text().splitlines()) if "loss" in line
        ]
    step, wait = (median(line[name] for line in lines) for name in ("step_seconds", "data_wait_seconds"))
    print(
        f"{' '.join(settings) or 'ftrain run'}: {step * 1e3:.1f} ms a step, of which logging "
        f"{mean(timed['logging']) / step:.2%} "
        f"and waiting for data {wait / step:.2%}; the library {median(timed['library']) * 1e3:.1f} ms"
    )


class StockBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        sizes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
        self.qkv, self.o, self.up, self.down = (nn.Linear(*each, bias=False) for each in sizes)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class StockVit(nn.Module):
    def __init__(self, image, patch, width, heads, layers):
        super().__init__()
        self.patch, self.patches = patch, nn.Linear(3 * patch**2, width, bias=False)
        self.places = nn.Parameter(torch.randn((image // patch) ** 2, width))
        self.blocks = nn.Sequential(*(StockBlock(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.RMSNorm(width, 1e-5), nn.Linear(width, 4, bias=False))

    def forward(self, images, labels):
        patches = images.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch).permute(0, 2, 3, 1, 4, 5)
        return F.cross_entropy(
            self.head(self.blocks(self.patches(patches.flatten(3).flatten(1, 2)) + self.places).mean(1)), labels
        )


def vision(**sizes):
    example = runpy.run_path("examples/vision_transformer.py")
    optimizer = ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.adamw(1e-3))
    (init, step), module = ft.compile(example["vit"](**sizes), optimizer, donate=True), StockVit(**sizes)
    state, batch = init(), example["batch_at"](0, image=sizes["image"])
    compiled, adamw = torch.compile(module, dynamic=False), torch.optim.AdamW(module.parameters(), fused=True)

    def ours():
        nonlocal state
        state = step(state, batch)

    def stock():
        compiled(**batch).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0, foreach=True)
        adamw.step()
        adamw.zero_grad()

    contenders = {"ftrain": ours, "stock": stock, "stock with our host settings": fastest_products()(stock)}
    found = (f"{name} {seconds * 1e3:.1f} ms" for name, seconds in median_seconds(contenders, 30).items())
    print(f"ViT {sizes}: {', '.join(found)}", flush=True)


def twenty_models():
    """Each has another shape, and about 50 MiB of state."""
    resident, batch = [], {"x": torch.ones(4, 2), "y": torch.ones(4, 1)}
    for number in range(20):
        init, step = ft.compile(ft.models.mlp(2, width=1024 + 8 * number, layers=1), ft.optim.adamw(1e-3))
        with torch.profiler.profile() as profile:
            state = step(init(), batch)
        assert any("CompiledFxGraph" in event.name for event in profile.events()) and state.metrics["loss"].isfinite()
        del init, step, state, profile
        gc.collect()
        return_freed_memory()
        resident.append(psutil.Process().memory_info().rss >> 20)
    print(
        f"Twenty models compiled. Resident after dropping the second: {resident[1]} MiB; the last: {resident[-1]} MiB"
    )


PARTS = {
    "command": lambda: [command(*each) for each in ([], ["log.tensorboard=true"])],
    "vision": lambda: [
        vision(image=image, patch=4, width=width, heads=4, layers=4) for image, width in ((16, 64), (32, 192))
    ],
    "twenty": twenty_models,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
