"""Matmuls that take over an activation, its gradient or LoRA's term: where they are used, and that nothing changes."""

from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import ftrain as ft
from ftrain.backends.checking.comparing import relative_error
from ftrain.compiler.joint import Value
from ftrain.compiler.lowering import TraceContext
from ftrain.compiler.pieces import trace_pieces
from ftrain.core.nodes import name_of
from ftrain.plan.plan import make_plan
from tests.support.gpu import INTERPRETS, GpuOnCpu
from tests.support.parity import Case, assert_close_updates

pytestmark = pytest.mark.skipif(not INTERPRETS, reason="needs Triton's interpreter")

# The softmax and attention have tests of their own, and the interpreter is slow.
FUSING = GpuOnCpu(least_fused=1, refused=frozenset({"Triton softmax head"}))
LORA = {"targets": ["all"], "rank": 8}
FUSED = ("activated_matmul", "activation_gradient_matmul", "thin_summed_matmuls")


def fused_calls(model, backend=FUSING, piece=1, **settings):
    """Returns the counts of the fused operators in a piece's two graphs, and the names of all their calls."""
    batch = dict.fromkeys(("tokens", "targets"), Value((2, 16), (2, 16), torch.int64))
    plan = make_plan(model, backend=backend, **settings)
    graphs = trace_pieces(plan, TraceContext(), batch, 1, train=True)[piece]
    nodes = [node for graph in (graphs.forward, graphs.backward) if graph for node in graph.nodes.nodes]
    calls = Counter(map(name_of, nodes))
    return tuple(calls[name] for name in FUSED), set(calls)


def case(family="llama", lora=None, mesh=None, settings=None, **options):
    options = {"device": FUSING, "precision": "fp16"} | options
    settings = {"layers": 1, "ffn": 48} | (settings or {})
    return Case(family, settings, mesh or {}, options, rows=4, steps=2, lora=lora)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (case("gpt2"), (1, 1, 0)),
        (case("llama"), (1, 1, 0)),
        (case("gemma", remat="full"), (2, 1, 0)),
        (case("llama", LORA), (1, 1, 7)),
        (case("gpt2", LORA), (1, 1, 7)),
    ],
    ids=["gelu", "swiglu", "geglu, recomputed", "swiglu with lora", "gelu with lora"],
)
def test_a_block_has_no_pass_for_its_activation_and_trains_as_before(run, expected):
    counts, names = fused_calls(run.model(), remat=run.options.get("remat", "none"))
    assert counts == expected
    assert not names & {"silu", "gelu", "silu_backward", "gelu_backward"}
    assert_close_updates(run)


@pytest.mark.parametrize(
    "run",
    [
        case(mesh={"tp": 2}, remat="selective"),
        case(lora=LORA, mesh={"pp": 2}, settings={"layers": 2}, pipeline=ft.Pipeline("zero-bubble"), microbatch=2),
    ],
    ids=["tp", "zero-bubble"],
)
def test_fused_matmuls_train_alike_on_a_mesh(run):
    assert_close_updates(run)


def test_selective_recomputation_still_redoes_the_activation():
    counts, names = fused_calls(case().model(), remat="selective")
    assert counts == (1, 1, 0)
    assert "silu" in names


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        (case(settings={"ffn": 44}).model(), FUSING),
        (case().model(), replace(FUSING, least_fused=1 << 22)),
        (case().model(), replace(FUSING, capability=(8, 0))),
    ],
    ids=["unaligned", "small", "another GPU"],
)
def test_other_matmuls_stay_with_cublas(model, backend):
    assert fused_calls(model, backend)[0] == (0, 0, 0)


def up_first(first, second, down):
    return down(first * F.silu(second))


def exact_gelu(first, second, down):
    return down(F.gelu(first) * second)


def gate_used_twice(first, second, down):
    return down(F.silu(first) * second) + down(first)


def hidden_used_twice(first, second, down):
    hidden = F.silu(first) * second
    return down(hidden) + hidden.mean(-1, keepdim=True)


def activation_squared(first, second, down):
    return down(F.silu(first) * F.silu(first) + second)


def broadcast_gate(first, second, down):
    return down(F.silu(first) * second.mean(-1, keepdim=True))


def two_activations(first, second, down):
    return down(F.silu(first) * F.gelu(second, approximate="tanh"))


def swiglu(first, second, down):
    return down(F.silu(first) * second)


def own_layer(layer, trainable=("*",)):
    """Returns a model of one piece, whose loss is the square of `layer(p, x)`."""

    def piece(p, x, batch, key):
        y = layer(p, ft.nn.embedding(batch["tokens"], p["embed"]))
        return y.float().square().sum(), batch["tokens"].ge(0).sum()

    wide = ft.Param(ft.normal(0.3), mlp=24, embed=16)
    params = {"first": wide, "second": wide, "down": ft.Param(ft.normal(0.3), embed=16, mlp=24)}
    model = ft.Model(params | {"embed": ft.Param(ft.normal(1.0), vocab=9, embed=16)}, [ft.Piece(piece)])
    return replace(model, trainable=trainable)


@pytest.mark.parametrize(
    ("pattern", "trainable"),
    [
        *product(
            [
                up_first,
                exact_gelu,
                gate_used_twice,
                hidden_used_twice,
                activation_squared,
                broadcast_gate,
                two_activations,
            ],
            [("*",), ("embed", "down")],
        ),
        (swiglu, ("first",)),
        (swiglu, ("second", "down")),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "+".join(value),
)
def test_a_layer_that_only_resembles_the_pattern_keeps_its_gradients(pattern, trainable):
    def layer(p, x):
        return pattern(ft.nn.linear(x, p["first"]), ft.nn.linear(x, p["second"]), lambda h: ft.nn.linear(h, p["down"]))

    assert_gradients_follow_fp32(own_layer(layer, trainable))


@pytest.mark.parametrize("addend", ["matrix", "strided row", "one number", "row"])
def test_whatever_addmm_adds_beside_loras_term_is_added(addend):
    def layer(p, x):
        x = x.flatten(0, 1)
        matrix = (x @ p["second"].T).tanh()
        addends = {"matrix": matrix, "strided row": p["second"][:, 0], "one number": matrix[0, :1], "row": matrix[0]}
        return torch.addmm(addends[addend], x, p["first"].T) + (x @ p["first"][:8].T) @ p["down"][:8]

    assert_gradients_follow_fp32(own_layer(layer))


def assert_gradients_follow_fp32(model):
    batch = {"tokens": torch.arange(18).view(2, 9) % 9}
    gradients = []
    for device, precision in ((FUSING, "fp16"), ("cpu", "fp32")):
        init, step = ft.compile(model, ft.optim.sgd(0.1), device=device, precision=precision, compile=False)
        gradients.append(ft.tree.flatten(step.value_and_grad(init(), batch)[1]))
    for path, expected in gradients[1].items():
        assert relative_error(ft.whole(gradients[0][path]), ft.whole(expected)) < 0.01, path
