"""A new architecture, with no word of ranks in it. It learns which quarter of a noisy image is brighter.

python examples/vision_transformer.py
torchrun --nproc-per-node 8 examples/vision_transformer.py fsdp=2 tp=2 pp=2
"""

import sys

import torch
from einops import rearrange
from torch.nn.functional import gelu

import ftrain as ft
from ftrain.nn import constrain, linear, rms_norm


def vit(image=16, patch=4, width=64, heads=4, layers=4, classes=4):
    def embed(p, x, batch, key):
        patches = rearrange(batch["images"], "b c (h i) (w j) -> b (h w) (c i j)", i=patch, j=patch)
        return constrain(linear(patches, p["patches"]) + p["places"], "batch seq embed")

    def block(p, x, batch, key):
        normed = rms_norm(x, p["attn_norm"])
        mixed = ft.nn.attention(*(linear(normed, p[name]) for name in "qkv"), causal=False)
        x = x + constrain(linear(mixed, p["o"], inputs=2), "batch seq embed")
        hidden = gelu(linear(rms_norm(x, p["mlp_norm"]), p["up"]))
        return x + constrain(linear(hidden, p["down"]), "batch seq embed")

    def head(p, x, batch, key):
        return ft.nn.classify(linear(rms_norm(x.mean(1), p["norm"]), p["out"]), batch["labels"])

    each_head = {"heads": heads, "head_dim": width // heads}
    layer = {
        **{name: ft.Param(1.0, embed=width) for name in ("attn_norm", "mlp_norm")},
        **{name: ft.Param(**each_head, embed=width) for name in "qkv"},
        "o": ft.Param(embed=width, **each_head),
        "up": ft.Param(mlp=4 * width, embed=width),
        "down": ft.Param(embed=width, mlp=4 * width),
    }
    places = ft.Param(ft.normal(0.2), place=(image // patch) ** 2, embed=width)
    params = {
        "embed": {"patches": ft.Param(embed=width, pixel=3 * patch**2), "places": places},
        "blocks": [layer] * layers,
        "head": {"norm": ft.Param(1.0, embed=width), "out": ft.Param(classes=classes, embed=width)},
    }
    blocks = [ft.Piece(block, f"blocks.{number}") for number in range(layers)]
    return ft.Model(params, [ft.Piece(embed, "embed"), *blocks, ft.Piece(head, "head")])


def batch_at(step, rows=32, image=16):
    random, half = torch.Generator().manual_seed(step), torch.arange(image) * 2 // image
    labels = torch.randint(4, (rows,), generator=random)
    brighter = 2 * half[:, None] + half == labels[:, None, None, None]
    return {"images": torch.randn(rows, 3, image, image, generator=random) + brighter, "labels": labels}


def train(mesh, steps=60):
    optimizer = ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.adamw(2e-3))
    init, step = ft.compile(vit(), optimizer, mesh=mesh, donate=True)
    state = init(seed=0)
    for number in range(steps):
        state = step(state, batch_at(number))
        yield float(state.metrics["loss"])


if __name__ == "__main__":
    sizes = {axis: int(size) for axis, size in (each.split("=") for each in sys.argv[1:])}
    for loss in train(ft.mesh(**sizes)):
        print(f"loss {loss:.4f}")
