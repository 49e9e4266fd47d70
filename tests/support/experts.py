"""Runs with experts that also show their routing, and a model of one's own that has experts."""

from dataclasses import dataclass
from functools import partial

import torch

import ftrain as ft
from tests.support.parity import Case, train


def _loads(sums):
    return torch.cat([x for name, x in sorted(sums.items()) if name.startswith("expert_load")]).tolist()


def train_and_route(case):
    """Beside the run, the first batch's summed loads, which one token's other choice would move by over 1e-3."""
    init, step = case.compile()
    return train(case), _loads(step.evaluate(init(seed=1), case.batch(0)))


def reference_loads(case):
    model = ft.models.configure(case.model().config, dropout=0.0).build()
    return _loads(model.apply(model.init(seed=1), case.batch(0))[2])


def _layer(use, p, x, batch, key):
    x = ft.nn.embedding(batch["tokens"], p["embed"])
    # All tokens choose the first two of four experts.
    routing = ft.nn.route(x, p["router"], 2, bias=torch.tensor([9.0, 9, 0, 0]))
    y = ft.nn.experts(x, routing.choices, routing.gates, **p["experts"])
    if use == "every one":
        y = y + torch.einsum("bse,edm->bsd", routing.shares, p["experts"]["down"]) / len(p["experts"]["down"])
    return ft.nn.Logits(y, p["embed"])


@dataclass(frozen=True)
class OwnCase(Case):
    def model(self):
        start = ft.normal(0.3)
        up, down = ft.Param(start, expert=4, mlp=6, embed=8), ft.Param(start, expert=4, embed=8, mlp=6)
        params = {"embed": ft.Param(start, vocab=31, embed=8), "router": ft.Param(start, expert=4, embed=8)}
        params["experts"] = {"gate": up, "up": up, "down": down}
        piece = ft.Piece(partial(_layer, self.settings["use"]))
        return ft.Model(params, [piece], ft.models.Llama(vocab=31), objective=ft.objectives.next_token)
