"""The feed-forward layer of Llama and its relatives: one gated layer, or a mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

from torch import Tensor
from torch.nn.functional import silu

from ftrain import nn
from ftrain.core.errors import UserError
from ftrain.core.param import Init, Param
from ftrain.core.result import Result
from ftrain.core.tree import Tree
from ftrain.models.transformer import LayerNumbers, Transformer
from ftrain.nn import constrain, linear
from ftrain.nn.routing import Score, check_routing
from ftrain.objectives.preferences import counted

MAX_EXPERTS = 1 << 16


@dataclass(frozen=True, kw_only=True)
class FeedForward(Transformer):
    """The settings of the feed-forward layers. `ffn` defaults to 8/3 of `width`, rounded up to a multiple of 64.

    Args:
        experts: Turns the feed-forward layers into so many experts.
        experts_per_token: How many of them each token goes through.
        expert_ffn: The hidden size of an expert. The default is `ffn`.
        shared_experts: How many further experts every token goes through.
        dense_layers: The numbers of the layers that have no experts, from 0.
        router: How experts are scored: "softmax" or "sigmoid".
        expert_groups: The experts form so many groups.
        groups_per_token: A token's experts come from so many of them.
        normalize_gates: Whether a token's gates are scaled to add up to 1.
        gate_scale: What the gates are then multiplied by.
        balance: The weight of the balance loss, which is averaged over the layers.
        bias_rate: How far the routers' balancing bias moves in a step. With None, there is no bias.
    """

    may_be_zero: ClassVar[tuple[str, ...]] = ("dropout", "shared_experts", "balance", "bias_rate")

    experts: int | None = None
    experts_per_token: int = 2
    expert_ffn: int | None = None
    shared_experts: int = 0
    dense_layers: LayerNumbers = ()
    router: Score = "softmax"
    expert_groups: int = 1
    groups_per_token: int = 1
    normalize_gates: bool = True
    gate_scale: float = 1.0
    balance: float = 0.01
    bias_rate: float | None = None

    @property
    def ffn_size(self) -> int:
        return self.ffn or 64 * -(-self.width * 8 // (3 * 64))

    @property
    def expert_size(self) -> int:
        return self.expert_ffn or self.ffn_size

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.experts or 0) > MAX_EXPERTS:
            raise UserError(f"experts = {self.experts} is past the limit of {MAX_EXPERTS:,}.")
        if self.experts:
            check_routing(self.experts, self.experts_per_token, self.router, self.expert_groups, self.groups_per_token)
        for name, default in _NO_EXPERTS.items() if not self.experts else ():
            if getattr(self, name) != default:
                raise UserError(f"The model's {name} is a setting of experts, and it has none. Set `experts` too.")

    def at_layer(self, layer: int) -> Self:
        return replace(self, **_NO_EXPERTS) if layer in self.dense_layers else self

    def work(self, param: Param) -> float:
        return param.numel * (self.experts_per_token / param.shape[0] if param.holds_experts else 1)


_NO_EXPERTS: dict[str, Any] = {each.name: each.default for each in fields(FeedForward)[len(fields(Transformer)) :]}


def mlp_params(c: Transformer, units: int, last: Init | None, **stack: int) -> Tree[Param]:
    return {
        "gate": Param(**stack, mlp=units, embed=c.width),
        "up": Param(**stack, mlp=units, embed=c.width),
        "down": Param(last, **stack, embed=c.width, mlp=units),
    }


def feed_forward_params(c: FeedForward, last: Init | None = None) -> Tree[Param]:
    """Declares the layer. `last` is how its output's matrices start."""
    if not c.experts:
        return mlp_params(c, c.ffn_size, last)
    params = {
        "router": Param(expert=c.experts, embed=c.width),
        "experts": mlp_params(c, c.expert_size, last, expert=c.experts),
    }
    if c.bias_rate is not None:
        params["router_bias"] = nn.balancing_bias(c.experts, c.bias_rate)
    return params | ({"shared": mlp_params(c, c.shared_experts * c.expert_size, last)} if c.shared_experts else {})


def mlp(p: Tree, x: Tensor, activation: Callable[[Tensor], Tensor] = silu) -> Tensor:
    return linear(activation(linear(x, p["gate"])) * linear(x, p["up"]), p["down"])


def feed_forward(c: FeedForward, p: Tree, x: Tensor, batch: Tree) -> Result:
    """Returns the layer's output, with the balance loss, the load and the bias's statistics if it has experts."""
    if not c.experts:
        return Result(constrain(mlp(p, x), "batch seq embed"))
    bias = p.get("router_bias")
    routing = nn.route(
        x, p["router"], c.experts_per_token, score=c.router, bias=bias, groups=c.expert_groups,
        groups_per_token=c.groups_per_token, normalize=c.normalize_gates,
    )  # fmt: skip
    y = nn.experts(x, routing.choices, routing.gates * c.gate_scale, **p["experts"])
    y = constrain(y + mlp(p["shared"], x) if c.shared_experts else y, "batch seq embed")
    # Padding is a document whose number is negative.
    balance = nn.balance(routing, counted(batch), batch["documents"] >= 0 if "documents" in batch else None)
    layers = len(set(range(c.layers)) - set(c.dense_layers))
    losses = {"balance_loss": balance.loss * (c.balance / layers)}
    return Result(y, losses, {"expert_load/{piece}": balance.load}, {} if bias is None else {bias: balance.tokens})
