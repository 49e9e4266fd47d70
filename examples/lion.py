"""A new optimizer. `ftrain run specs/tiny.toml optimizer.name=examples/lion.py:lion optimizer.lr=5e-4`"""

import torch

import ftrain as ft


def lion(lr, betas=(0.9, 0.99), weight_decay=0.1):
    def init(params):
        return {"count": torch.zeros(()), "mean": ft.tree.map(torch.zeros_like, params)}

    def update(grads, state, params):
        def change(g, m, p):
            return -rate * (torch.lerp(g, m, betas[0]).sign() + weight_decay * p)

        rate = lr(state["count"]) if callable(lr) else lr
        mean = ft.tree.map(lambda g, m: torch.lerp(g, m, betas[1]), grads, state["mean"])
        return ft.tree.map(change, grads, state["mean"], params), {"count": state["count"] + 1, "mean": mean}

    return ft.optim.Transform("lion", init, update)
