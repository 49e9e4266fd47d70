"""ftrain, through its library. The variant "blas" leaves the products to the library that the peers use."""

from dataclasses import replace

import ftrain as ft
from ftrain.compiler.plan import make_plan
from ftrain.compiler.tuning import tuning_for
from ftrain.runtime.step import Step
from ftrain.runtime.world import join


def build(cell, variant, device):
    model = ft.models.llama(layers=cell.layers, width=cell.width, heads=cell.heads, ffn=cell.ffn, vocab=cell.vocab)
    optimizer = ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.adamw(3e-4))
    options = {"mesh": ft.mesh(**cell.mesh), "microbatch": cell.microbatch, "remat": cell.remat, "device": device}
    if variant == "blas":
        plan = make_plan(model, **options, tuning=replace(tuning_for(device), onednn=False))
        step = Step(plan, optimizer, join(plan.mesh, device), "inductor", donate=True)
    else:
        _, step = ft.compile(model, optimizer, **options, donate=True)
    state = step.init(seed=0)

    def train(tokens, targets):
        nonlocal state
        state = step(state, {"tokens": tokens, "targets": targets})
        return state.metrics["loss"]

    return train
