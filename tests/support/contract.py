"""A model that uses all of the contract, and its run by plain autograd."""

from functools import partial

import torch

import ftrain as ft
from tests.support.library import arrays


def _embed(p, x, batch, key):
    x = ft.constrain(ft.nn.embedding(batch["tokens"], p), "batch seq embed")
    return {
        "x": x + batch["sound"].mT.sum(-1, keepdim=True) * batch["style"].sum(1)[:, None, None],
        "row": batch["style"],
    }


def _block(window, p, carried, batch, key):
    x = carried["x"] - p["mean"]
    heads = ft.nn.linear(x, p["q"])
    mixed = ft.nn.attention(heads, heads, heads, ft.nn.AttentionOptions(window=window, scale=0.7), cap=window and 2.0)
    y = ft.constrain(ft.nn.linear(mixed, p["o"], inputs=2), "batch seq embed")
    return ft.Result(
        carried | {"x": x + y + ft.nn.along_row(lambda row: row.cumsum(1) / 9, y)},
        losses={"size": 0.1 * y.square().sum()},
        sums={"peak/{piece}": y.amax(-1).sum(), "features": x.sum((0, 1))},
        statistics={p["mean"]: {"sum": carried["x"].sum((0, 1)), "tokens": batch["tokens"].numel()}},
    )


def _head(p, carried, batch, key):
    return {"logits": ft.nn.Logits(carried["x"], p, scale=1.5, cap=3.0), "row": carried["row"]}


def running_mean(mean, statistics):
    return (mean + statistics["sum"] / statistics["tokens"]) / 2


def squared(outputs, batch):
    """A loss that is not linear in the log-probabilities."""
    return outputs["logits"].log_probs(batch["targets"]).square().sum(), (batch["targets"] >= 0).sum()


OBJECTIVES = {"z": partial(ft.objectives.next_token, z_loss=0.05), "squared": squared}


def model(objective="z", trainable=("*",)):
    wide = ft.normal(0.3)
    layer = {
        "q": ft.Param(wide, heads=2, head_dim=4, embed=8),
        "o": ft.Param(wide, embed=8, heads=2, head_dim=4),
        "mean": ft.Param(0.0, embed=8).updated_by(running_mean),
    }
    table = ft.Param(wide, vocab=21, embed=8)
    blocks = [ft.Piece(partial(_block, window), f"blocks.{n}") for n, window in enumerate([None, 3, None])]
    return ft.Model(
        {"embed": table, "blocks": [layer] * 3, "head": table},
        [ft.Piece(_embed, "embed"), *blocks, ft.Piece(_head, "head")],
        trainable=trainable,
        batch_axes={"sound": "batch _ seq", "style": "batch _"},
        objective=OBJECTIVES[objective],
    )


def batch(step):
    random = torch.Generator().manual_seed(step)
    tokens, targets = torch.randint(21, (2, 4, 8), generator=random)
    sound, style = torch.randn(4, 3, 8, generator=random) / 4, torch.randn(4, 5, generator=random) / 2
    return {"tokens": tokens, "targets": targets.masked_fill(tokens < 4, -100), "sound": sound, "style": style}


def by_autograd(*settings):
    own = model(*settings)
    params = ft.tree.flatten(own.init())
    for step in range(2):
        leaves = {path: x.clone().requires_grad_() for path, x in params.items()}
        total, count, sums = own.apply(ft.tree.refill(own.params, leaves.values()), batch(step))
        (total / count).backward()
        for path in (path for path in params if ft.tree.matches(path, own.trainable)):
            statistics = {name: sums.get(f"statistics/{path}/{name}") for name in ("sum", "tokens")}
            is_mean = path.endswith("mean")
            params[path] = running_mean(params[path], statistics) if is_mean else params[path] - 0.1 * leaves[path].grad
    metrics = {name: x.detach() / count for name, x in sums.items() if not name.startswith("statistics")}
    metrics["loss"] = total.detach() / count - metrics["size"] - metrics.get("z_loss", 0)
    return arrays(params), arrays(metrics)


def by_step(settings, mesh, options, in_halves=False):
    options = {"compile": False, "device": "cpu", "precision": "fp32"} | options
    init, step = ft.compile(model(*settings), ft.optim.sgd(0.1), mesh=ft.mesh(**mesh), **options)
    state = init()
    for number in range(2):
        if in_halves:
            metrics, grads = step.value_and_grad(state, batch(number))
        state = step.update(state, grads, metrics) if in_halves else step(state, batch(number))
    outputs = step.outputs(init(), {name: x for name, x in batch(0).items() if name != "targets"})
    return arrays(state.params), arrays(state.metrics), arrays(outputs)


def _shifting(p, x, batch, key):
    return x + x.cumsum(1) * p


def rereading_model():
    """It looks along its rows unseen by any primitive, and makes its own loss from logits with a cap."""

    def head(p, x, batch, key):
        logits = 20 * torch.tanh(ft.nn.linear(x, p) / 20)
        return torch.nn.functional.cross_entropy(logits.mT, batch["targets"], reduction="sum"), len(x)

    table = ft.Param(ft.normal(1.0), vocab=16, embed=8)
    first = ft.Piece(lambda p, x, batch, key: ft.nn.embedding(batch["tokens"], p), "embed")
    params = {"embed": table, "share": ft.Param(-0.7), "head": table}
    return ft.Model(params, [first, ft.Piece(_shifting, "share"), ft.Piece(head, "head")])
