"""Uses of the library that tests run on pooled ranks."""

import os
import runpy
from contextlib import chdir
from dataclasses import dataclass
from unittest import mock

import torch

import ftrain as ft
from tests.support.outside import random_transformers_model
from tests.support.parity import Case
from tests.support.runs import ROOT

eagerly = mock.patch.dict(os.environ, TORCH_COMPILE_DISABLE="1")


@eagerly
def example_losses(name, mesh, steps, *rest):
    return list(runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["train"](ft.mesh(**mesh), steps, *rest))


@eagerly
def execute(code, folder):
    with chdir(folder):
        exec(code, {})


@dataclass(frozen=True)
class LionCase(Case):
    def transform(self):
        return runpy.run_path(str(ROOT / "examples/lion.py"))["lion"](1e-5)


OPTIMIZERS = {
    "adamw": lambda model: ft.optim.adamw(0.01, (0.8, 0.99), 1e-6, 0.3, ()),
    "sgd": lambda model: ft.optim.sgd(0.01, momentum=0.9),
    "agd": lambda model: ft.optim.agd(0.01, delta=0.05, weight_decay=0.3, no_decay=()),
    "muon": lambda model: ft.optim.muon(model, 0.01, scale="original", rest=ft.optim.sgd(0.01)),
    "groups": lambda model: ft.optim.chain(
        ft.optim.by_path({"blocks.0*": ft.optim.sgd(0.1)}, ft.optim.sgd(0.01)), ft.optim.ema(0.9)
    ),
}
SMALL = Case(settings={"layers": 1, "width": 16, "ffn": 21, "vocab": 11})


def noise(step):
    """Gradients that are the same for every optimizer and mesh."""
    random = torch.Generator().manual_seed(step)
    return ft.tree.map(lambda param: torch.randn(param.shape, generator=random), SMALL.model().params)


def weights_after_twenty_updates(name, mesh):
    model, sharding = SMALL.model(), ft.Sharding(zero1=True)
    init, step = ft.compile(
        model, OPTIMIZERS[name](model), mesh=ft.mesh(**mesh), sharding=sharding, compile=False, device="cpu"
    )
    state = init()
    for number in range(20):
        state = step.update(state, noise(number))
    return arrays((ft.optim.averaged(state) if name == "groups" else state).params)


def arrays(values):
    return {path: x.numpy() for path, x in ft.tree.flatten(ft.whole(values)).items()}


def step_in_halves_and_whole(case):
    init, step = case.compile()
    state, batch = init(seed=1), case.batch(0)
    metrics, grads = step.value_and_grad(state, batch)
    halves, whole = step.update(state, grads, metrics), step(state, batch)
    seen = {"logits": step.logits(state, batch), "hidden": step.activations(state, batch, 2), "grads": grads}
    return [arrays([each.params, each.metrics]) for each in (halves, whole)], arrays(seen)


def source_after_training_its_copy(case):
    init, step = case.compile()
    source = init()
    step(init(params=source.params), case.batch(0))
    return arrays(source.params)


def next_token_loss(module, batch):
    logits = module(input_ids=batch["tokens"], attention_mask=batch["mask"], use_cache=False).logits
    total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
    return total, (batch["targets"] != -100).sum()


def masked_batch(step):
    return Case().batch(step) | {"mask": torch.arange(16) < torch.arange(9, 17)[:, None]}


def trained_transformers_model(name, mesh):
    module = random_transformers_model(name)
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        torch.nn.init.zeros_(next(module.parameters()))
    model = ft.from_module(module, next_token_loss)
    init, step = ft.compile(model, ft.optim.sgd(0.1), mesh=ft.mesh(**mesh), compile=False, device="cpu")
    return arrays(step(step(init(), masked_batch(0)), masked_batch(1)).params)


def tuned_and_exported(folder, mesh, format):
    """The logits before and after a step."""
    base, tokens = ft.pretrained(folder / "base"), torch.arange(12).view(2, 6)
    model = ft.models.lora(base.model) if format == "peft" else base.model
    init, step = ft.compile(model, ft.optim.adamw(0.01), mesh=ft.mesh(**mesh), compile=False, device="cpu")
    state = step(first := init(weights=base), {"tokens": tokens, "targets": tokens})
    ft.export(step, state, folder / "tuned", like=base, format=format)
    return [ft.whole(step.logits(each, {"tokens": tokens})).numpy() for each in (first, state)]


def refused(fn, *arguments):
    try:
        fn(*arguments)
    except ft.UserError as error:
        return str(error)
