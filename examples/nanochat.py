"""A model in the manner of nanochat: value embeddings, weighted skips, a capped head and a z-loss.

python examples/nanochat.py
torchrun --nproc-per-node 8 examples/nanochat.py fsdp=2 tp=2 pp=2
"""

import sys
from functools import partial

import torch

import ftrain as ft
from ftrain.nn import constrain, embedding, linear, rms_norm


def embed(p, x, batch, key):
    first = rms_norm(constrain(embedding(batch["tokens"], p), "batch seq embed"))
    return {"x": first, "first": first}


def block(p, carried, batch, key):
    x = p["keep"] * carried["x"] + p["skip"] * carried["first"]
    normed = rms_norm(x)
    q, k, v = (linear(normed, p[name]) for name in "qkv")
    if "values" in p:
        values = constrain(embedding(batch["tokens"], p["values"]), "batch _ embed").view(v.shape)
        v = v + 2 * linear(normed, p["gate"]).sigmoid()[..., None] * values
    q, k = (rms_norm(ft.nn.rotary(y, ft.nn.positions(x))) for y in (q, k))
    mixed = ft.nn.attention(q, k, v, documents=batch.get("documents"))
    x = x + constrain(linear(mixed, p["o"], inputs=2), "batch seq embed")
    hidden = linear(rms_norm(x), p["up"]).relu().square()
    x = x + constrain(linear(hidden, p["down"]), "batch seq embed")
    return ft.Result(carried | {"x": x}, sums={"mean_square/{piece}": x.float().square().mean(-1).sum()})


def head(p, carried, batch, key):
    return ft.nn.Logits(rms_norm(carried["x"]), p, cap=15.0)


def nanochat(vocab, layers=4, width=64, heads=4):
    each_head, start = {"heads": heads, "head_dim": width // heads}, ft.uniform((3 / width) ** 0.5)
    layer = {
        "keep": ft.Param(1.0),
        "skip": ft.Param(0.1),
        **{name: ft.Param(start, **each_head, embed=width) for name in "qkv"},
        "o": ft.Param(0.0, embed=width, **each_head),
        "up": ft.Param(start, mlp=4 * width, embed=width),
        "down": ft.Param(0.0, embed=width, mlp=4 * width),
    }
    values = {"values": ft.Param(start, vocab=vocab, embed=width), "gate": ft.Param(0.0, heads=heads, embed=width)}
    params = {
        "embed": ft.Param(ft.normal(1.0), vocab=vocab, embed=width),
        "blocks": [layer | values if number % 2 else layer for number in range(layers)],
        "head": ft.Param(ft.normal(0.001), vocab=vocab, embed=width),
    }
    blocks = [ft.Piece(block, f"blocks.{number}") for number in range(layers)]
    pieces = [ft.Piece(embed, "embed", cost=0), *blocks, ft.Piece(head, "head")]
    return ft.Model(params, pieces, objective=partial(ft.objectives.next_token, z_loss=1e-4))


def batch_at(step):
    """Rows that count upwards from a random start."""
    rows = (torch.randint(32, (8, 1), generator=torch.Generator().manual_seed(step)) + torch.arange(17)) % 32
    return {"tokens": rows[:, :-1], "targets": rows[:, 1:]}


def train(mesh, steps=30, folder="runs/nanochat-example"):
    """Yields the losses of a run that is saved and resumed half way, and then the ids that it generates."""
    model = nanochat(vocab=32)
    init, step = ft.compile(model, ft.optim.muon(model, 0.02, matrices=["*.[qkvo]", "*.up", "*.down"]), mesh=mesh)
    state = init(seed=0)
    while state.step < steps:
        state = step(state, batch_at(state.step))
        yield float(state.metrics["loss"])
        if state.step == steps // 2:
            ft.save(state, folder)
            state = ft.load(folder, like=init())
    yield list(ft.generate(step, state, [3, 4, 5], max_tokens=8))


if __name__ == "__main__":
    sizes = {axis: int(size) for axis, size in (each.split("=") for each in sys.argv[1:])}
    print(*train(ft.mesh(**sizes)), sep="\n")
