"""Gemma 3's text model: a Llama with norms after each branch too, and local layers that have their own rotary base."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

from torch import Tensor
from torch.nn.functional import gelu

from ftrain import nn
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.param import Param, normal
from ftrain.core.tree import Tree
from ftrain.models.feed_forward import mlp
from ftrain.models.llama import Llama, attention, block_params
from ftrain.models.llama import embed as llama_embed
from ftrain.models.sizes import GEMMAS
from ftrain.models.transformer import decoder


@dataclass(frozen=True, kw_only=True)
class Gemma(Llama, family="gemma"):
    """The settings of Gemma 3: those of `Llama`, without experts or biases, and these.

    Args:
        local_rope_base: The rotary base of the layers that have a window. They take no `rope_scaling`.
        query_size: Attention's scores are divided by the root of this. The default is the size of a head.
        logit_cap: The logits become `cap * tanh(logits / cap)`.
    """

    presets: ClassVar = GEMMAS

    tie: bool = True
    norm_eps: float = 1e-6
    rope_base: float = 1e6
    qk_norm: bool = True
    local_rope_base: float = 1e4
    query_size: int | None = None
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.experts or self.qkv_bias or not self.qk_norm:
            raise UserError("Gemma has qk_norm, and no experts or qkv_bias. Leave those as they are, or use llama.")

    def at_layer(self, layer: int) -> Self:
        own = super().at_layer(layer)
        return replace(own, rope_base=self.local_rope_base, rope_scaling=None) if own.window else own

    def build(self) -> Model:
        norm = Param(0.0, embed=self.width)
        layer = block_params(self) | {"post_attn_norm": norm, "post_mlp_norm": norm}
        # A norm's weight is stored as its difference from 1.
        layer = tree.map(lambda p: Param(0.0, **p.sizes([0])) if len(p.shape) == 1 else p, layer)
        params = {
            "embed": Param(normal(self.embed_std), vocab=self.vocab, embed=self.width),
            "blocks": [layer] * self.layers,
            "norm": norm,
        }
        return decoder(self, params, embed, block, head)


def norm(c: Gemma, x: Tensor, weight: Tensor) -> Tensor:
    return nn.rms_norm(x, 1 + weight.float(), c.norm_eps).to(weight.dtype)


def embed(c: Gemma, p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tensor:
    return llama_embed(c, p, x, batch, key) * c.width**0.5


def block(c: Gemma, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    attn = p["attn"] | {name: 1 + p["attn"][name].float() for name in ("q_norm", "k_norm")}
    y = attention(c, attn, norm(c, x, p["attn_norm"]), batch, c.query_size and c.query_size**-0.5)
    x = x + nn.dropout(norm(c, y, p["post_attn_norm"]), c.dropout, key, "attn")
    y = nn.constrain(mlp(p["mlp"], norm(c, x, p["mlp_norm"]), partial(gelu, approximate="tanh")), "batch seq embed")
    return x + nn.dropout(norm(c, y, p["post_mlp_norm"]), c.dropout, key, "mlp")


def head(c: Gemma, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> nn.Logits:
    return nn.Logits(norm(c, x, p["norm"]), p["head"], cap=None if c.classes else c.logit_cap)
