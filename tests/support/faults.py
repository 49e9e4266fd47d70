"""Faults planted in the runtime, which `verify` must find."""

from contextlib import nullcontext
from unittest import mock

from ftrain.commands.verify.task import verify
from ftrain.core.errors import RunError
from ftrain.core.placements import local
from ftrain.runtime.executor import Executor
from ftrain.runtime.gradients import Gradients
from ftrain.runtime.step import Step
from ftrain.runtime.weights import Weights
from ftrain.spec.resolving import resolve
from tests.support.runs import NoSignals


def _after(owner, name, change):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda self, *arguments: change(self, original(self, *arguments), *arguments))


def badly_gathered_weight():
    def change(self, weights, stacks):
        return [w.roll(1, 0) if "blocks.1.mlp.down" in s.paths else w for s, w in zip(stacks, weights, strict=True)]

    return _after(Weights, "take", change)


def gradient_counted_twice():
    return _after(Gradients, "finish", lambda _, sums: {p: x * (1 + (p == "blocks.0.attn.v")) for p, x in sums.items()})


def dropped_microbatch():
    return _after(Executor, "_take", lambda _, tensors, edge: [x * (edge != (2, 1, True)) for x in tensors])


def stale_update():
    def change(self, state, *_):
        local(state.params["blocks"][1]["mlp_norm"]).fill_(1)
        return state

    return _after(Step, "update", change)


def overflow():
    return _after(
        Weights,
        "take",
        lambda _, weights, stacks: [
            w / ("blocks.0.mlp.up" not in s.paths) for s, w in zip(stacks, weights, strict=True)
        ],
    )


def verdict(spec, fault=nullcontext, **options):
    """None if it passes."""
    try:
        with fault():
            verify(resolve(spec), NoSignals(), **options)
    except RunError as error:
        return str(error)
