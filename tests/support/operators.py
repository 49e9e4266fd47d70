"""Small random pieces made of ordinary torch operators. Each maps [batch, seq, embed] to the same shape."""

import random
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from einops import rearrange, reduce

import ftrain as ft
from ftrain.compiler import joint
from tests.support.library import arrays


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, dy):
        return 3 * ctx.saved_tensors[0] ** 2 * dy


def _heads(x, p):
    return torch.einsum("bsd,hed->bshe", x, p["heads"])


def _merged(y, p):
    return torch.einsum("bshe,hed->bsd", y, p["heads"])


def _hidden(x, p):
    return ft.nn.linear(x, p["up"])


def _down(y, p):
    return ft.nn.linear(y, p["down"])


def _summed(x, p):
    """Under tp, a partial sum."""
    return _down(_hidden(x, p), p)


def _assigned(x, p):
    y = x.clone()
    y[:, 1:] = x[:, :-1] * 2
    return y


def _changed_through_a_view(x, p):
    y = _hidden(x, p)
    y[..., 1:3].mul_(3)
    return _down(y, p)


def _filled(x, p):
    y = torch.zeros(x.shape)
    y += x
    return y


PURE = {
    "matmul": lambda x, p: (x @ p["up"].T).tanh() @ p["down"].T,
    "F.linear": lambda x, p: F.linear(F.gelu(F.linear(x, p["up"], p["bias"])), p["down"], p["gain"]),
    "einsum": lambda x, p: _merged(_heads(x, p).sin(), p),
    "reshape": lambda x, p: (x.reshape(-1, x.shape[-1]) @ p["square"]).reshape(x.shape),
    "flatten heads": lambda x, p: _heads(x, p).flatten(2) @ p["heads"].flatten(0, 1),
    "scores": lambda x, p: (x @ x.mT).softmax(-1) @ x,
    "sdpa": lambda x, p: _merged(
        F.scaled_dot_product_attention(*[_heads(x, p).transpose(1, 2)] * 3, is_causal=True).transpose(1, 2), p
    ),
    "layer_norm": lambda x, p: F.layer_norm(x, x.shape[-1:], p["gain"], p["gain"]),
    "group_norm": lambda x, p: F.group_norm(x.mT, 2).mT,
    "normalize": lambda x, p: _down(F.normalize(_hidden(x, p), dim=-1), p),
    "softmax": lambda x, p: _down(_hidden(x, p).log_softmax(-1), p),
    "mean": lambda x, p: x - x.mean(1, keepdim=True) + _hidden(x, p).mean(-1, keepdim=True),
    "var": lambda x, p: x * _hidden(x, p).var(-1, keepdim=True) + x.std(1, keepdim=True),
    "max": lambda x, p: x + x.amax(1, keepdim=True) + _hidden(x, p).max(-1, keepdim=True).values,
    "logsumexp": lambda x, p: x + _hidden(x, p).logsumexp(-1, keepdim=True),
    "argmax": lambda x, p: x + F.embedding(_hidden(x, p).argmax(-1), p["up"]),
    "topk": lambda x, p: x * _hidden(x, p).topk(2).values.prod(-1, keepdim=True),
    "sort": lambda x, p: x.sort(1).values,
    "gather": lambda x, p: x + _hidden(x, p).gather(-1, (x > 0).long() * 4),
    "scatter": lambda x, p: _down(_hidden(x, p).scatter_add(-1, (x[..., :2] > 0).long(), x[..., :2]), p),
    "index": lambda x, p: x[:, torch.arange(x.shape[1]).flip(0)] + x[:, 1:2] + x[:, -1, None],
    "cumsum": lambda x, p: x.cumsum(1).flip(1) / 3,
    "roll": lambda x, p: x.roll(1, 1),
    "pad": lambda x, p: F.pad(x[:, :-1], (0, 0, 1, 0), value=0.5),
    "cat": lambda x, p: torch.cat(x.chunk(2, 1)[::-1], 1),
    "stack": lambda x, p: torch.stack([x, _summed(x, p)], 2).unbind(2)[1],
    "conv": lambda x, p: F.conv1d(x.mT, p["square"][..., None].expand(-1, -1, 3), p["gain"], padding=1).mT,
    "pool": lambda x, p: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    "repeat": lambda x, p: x.repeat(1, 2, 1)[:, 1::2] + x.repeat_interleave(2, 1)[:, : x.shape[1]],
    "einops": lambda x, p: reduce(rearrange(_heads(x, p), "b s h e -> b (s h) e"), "b n e -> b 1 1", "sum") * x,
    "tril": lambda x, p: x.tril().masked_fill(x > 0.3, 0.1),
    "where": lambda x, p: torch.where(_summed(x, p) > 0, x, _summed(x, p)),
    "partial and scalar": lambda x, p: (_summed(x, p) + 1) * 2 - torch.ones_like(_summed(x, p)),
    "partial squared": lambda x, p: _summed(x, p) * _summed(x, p) + 1 / (2 + _summed(x, p).abs()),
    "partial and plain": lambda x, p: _summed(x, p) + torch.arange(x.shape[-1]) / 4 + p["gain"],
    "outer": lambda x, p: x * torch.outer(p["bias"], p["bias"]).trace() + p["up"].norm() + p["down"].mean(),
    "weight norm": lambda x, p: _down(ft.nn.linear(x, p["up"] / p["up"].norm(dim=0)), p),
    "fft": lambda x, p: torch.fft.rfft(x, dim=1).abs().sum(1, keepdim=True) * x,
    "cross_entropy": lambda x, p: (
        x
        * F.cross_entropy(_hidden(x, p).flatten(0, 1), (x[..., 0] > 0).long().flatten(), reduction="none").view(
            len(x), -1, 1
        )
    ),
    "own gradient": lambda x, p: _Cube.apply(x),
    "in place": lambda x, p: (x + 1).mul_(2).relu_(),
    "constrain": lambda x, p: ft.constrain(x, "batch seq embed"),
}
CHANGING = {"assignment": _assigned, "view": _changed_through_a_view, "plain target": _filled}
OPERATORS = PURE | CHANGING


def model_of(names, sizes):
    def embed(p, x, batch, key):
        return ft.constrain(ft.nn.embedding(batch["tokens"], p), "batch seq embed")

    def middle(p, x, batch, key):
        for name in names:
            x = x + OPERATORS[name](x, p).tanh()
        return x

    mlp, heads, wide = sizes["mlp"], sizes["heads"], ft.normal(0.4)
    own = {
        "up": ft.Param(wide, mlp=mlp, embed=6),
        "bias": ft.Param(wide, mlp=mlp),
        "down": ft.Param(wide, embed=6, mlp=mlp),
        "heads": ft.Param(wide, heads=heads, head_dim=2, embed=6),
        "square": ft.Param(wide, other=6, embed=6),
        "gain": ft.Param(wide, embed=6),
    }
    last = ft.Piece(lambda p, x, batch, key: ((x * x.cos()).sum(), batch["tokens"].numel()), {})
    params = {"embed": ft.Param(wide, vocab=30, embed=6), "own": own}
    return ft.Model(params, [ft.Piece(embed, "embed"), ft.Piece(middle, "own"), last])


def draw(seed):
    """Over all seeds up to a third of their number, every operator comes once."""
    r, every = random.Random(seed), sorted(OPERATORS)
    random.Random(seed * 3 // len(every)).shuffle(every)
    names = [every[(3 * seed + offset) % len(every)] for offset in range(3)]
    return names, {"mlp": r.choice([6, 11, 12]), "heads": r.choice([3, 5, 6]), "seq": r.choice([5, 6, 12])}


def batch_of(sizes):
    return {"tokens": torch.randperm(30, generator=torch.Generator().manual_seed(0))[: 2 * sizes["seq"]].view(2, -1)}


def by_autograd(names, sizes):
    model = model_of(names, sizes)
    params = ft.tree.map(torch.Tensor.requires_grad_, model.init())
    (loss := torch.div(*model.apply(params, batch_of(sizes)))).backward()
    return arrays([loss.detach(), ft.tree.map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, params)])


def under_tp(names, sizes, sequence_parallel):
    """The loss and gradients, and whether the piece had to be traced with everything whole."""
    sharding = ft.Sharding(sequence_parallel=sequence_parallel)
    init, step = ft.compile(model_of(names, sizes), mesh=ft.mesh(tp=-1), sharding=sharding, compile=False, device="cpu")
    with (
        mock.patch.object(joint, "Joint", side_effect=joint.Joint) as traces,
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always", UserWarning)
        metrics, grads = step.value_and_grad(init(), batch_of(sizes))
    assert not seen, seen[0]
    return arrays([metrics["loss"], grads]), any(call.kwargs.get("gathers_all") for call in traces.call_args_list)
