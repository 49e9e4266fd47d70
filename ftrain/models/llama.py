"""Llama, and as its settings Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from ftrain import nn
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.param import Param, normal
from ftrain.core.result import Result
from ftrain.core.tree import Tree
from ftrain.models.feed_forward import FeedForward, feed_forward, feed_forward_params
from ftrain.models.sizes import LLAMAS
from ftrain.models.transformer import LayerNumbers, decoder
from ftrain.nn import constrain, dropout, linear, rms_norm


@dataclass(frozen=True, kw_only=True)
class Llama(FeedForward, family="llama"):
    """The settings of Llama and its relatives: those of `Transformer` and `FeedForward`, and these.

    Args:
        kv_heads: The number of key-value heads, which must divide `heads`. The default is `heads`.
        head_dim: The size of a head, which must be even. The default is `width / heads`.
        rope_base: The base of the rotary frequencies.
        rope_scaling: Their stretching for a longer context, as an `ft.nn.RopeScaling`.
        window: How many tokens each token attends to, itself included (Mistral). None is no limit.
        global_layers: The numbers of the layers that have no window, from 0.
        qkv_bias: Whether the query, key and value projections have biases (Qwen2).
        qk_norm: Whether each head's queries and keys are RMS-normalized (Qwen3).
        embed_std: The standard deviation of the embedding's starting values.
        zero_init: Whether each branch's last matrix starts at zero, so that a new block changes nothing.
    """

    presets: ClassVar = LLAMAS

    kv_heads: int | None = None
    head_dim: int | None = None
    rope_base: float = 1e4
    rope_scaling: nn.RopeScaling | None = None
    window: int | None = None
    global_layers: LayerNumbers = ()
    qkv_bias: bool = False
    qk_norm: bool = False
    embed_std: float = 0.02
    zero_init: bool = False

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or super().head_size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_head_count:
            raise UserError(f"kv_heads = {self.kv_heads} must divide heads = {self.heads}.")
        if self.head_size % 2:
            raise UserError(f"Rotary embeddings need an even head size, not {self.head_size}. Change heads.")
        if self.global_layers and not self.window:
            raise UserError("global_layers are the layers without the window, and there is none. Set `window` too.")

    def at_layer(self, layer: int) -> Self:
        window = None if layer in self.global_layers else self.window
        return replace(super().at_layer(layer), window=window, global_layers=())

    def build(self) -> Model:
        params = {
            "embed": Param(normal(self.embed_std), vocab=self.vocab, embed=self.width),
            "blocks": [block_params(self.at_layer(layer)) for layer in range(self.layers)],
            "norm": Param(1.0, embed=self.width),
        }
        return decoder(self, params, embed, block, head)


def block_params(c: Llama) -> dict[str, Tree[Param]]:
    q = {"heads": c.heads, "head_dim": c.head_size}
    kv = {"kv_heads": c.kv_head_count, "head_dim": c.head_size}
    last = 0.0 if c.zero_init else None
    attn = {
        "q": Param(**q, embed=c.width),
        "k": Param(**kv, embed=c.width),
        "v": Param(**kv, embed=c.width),
        "o": Param(last, embed=c.width, **q),
    }
    if c.qkv_bias:
        attn |= {"q_bias": Param(0.0, **q), "k_bias": Param(0.0, **kv), "v_bias": Param(0.0, **kv)}
    if c.qk_norm:
        attn |= {"q_norm": Param(1.0, head_dim=c.head_size), "k_norm": Param(1.0, head_dim=c.head_size)}
    return {
        "attn_norm": Param(1.0, embed=c.width),
        "attn": attn,
        "mlp_norm": Param(1.0, embed=c.width),
        "mlp": feed_forward_params(c, last),
    }


def attention(c: Llama, p: Tree, x: Tensor, batch: Tree, scale: float | None = None) -> Tensor:
    q, k, v = (linear(x, p[name], p.get(f"{name}_bias")) for name in "qkv")
    if c.qk_norm:
        q, k = (rms_norm(y, p[name], c.norm_eps).to(v.dtype) for y, name in ((q, "q_norm"), (k, "k_norm")))
    q, k = (nn.rotary(y, nn.positions(x), c.rope_base, c.rope_scaling) for y in (q, k))
    y = nn.attention(q, k, v, window=c.window, documents=batch.get("documents"), scale=scale)
    return constrain(linear(y, p["o"], inputs=2), "batch seq embed")


def embed(c: FeedForward, p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tensor:
    return dropout(constrain(nn.embedding(batch["tokens"], p["embed"]), "batch seq embed"), c.dropout, key)


def block(c: FeedForward, p: Tree, x: Tensor, batch: Tree, key: Tensor | None, attend: Callable = attention) -> Result:
    y = attend(c, p["attn"], rms_norm(x, p["attn_norm"], c.norm_eps), batch)
    x = x + dropout(y, c.dropout, key, "attn")
    result = feed_forward(c, p["mlp"], rms_norm(x, p["mlp_norm"], c.norm_eps), batch)
    return replace(result, x=x + dropout(result.x, c.dropout, key, "mlp"))


def head(c: FeedForward, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> nn.Logits:
    return nn.Logits(rms_norm(x, p["norm"], c.norm_eps), p["head"])
