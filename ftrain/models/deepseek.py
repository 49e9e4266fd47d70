"""DeepSeek-V3: Llama's block with latent attention, whose keys and values are made from a narrow vector a token."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from einops import rearrange
from torch import Tensor

from ftrain import nn
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.param import Param
from ftrain.core.tree import Tree
from ftrain.models.feed_forward import FeedForward, feed_forward_params
from ftrain.models.llama import block, embed, head
from ftrain.models.sizes import DEEPSEEKS
from ftrain.models.transformer import decoder
from ftrain.nn import linear, rms_norm
from ftrain.nn.rotary import yarn_gain

# The published model uses this for its latents, whatever `norm_eps` is.
_LATENT_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class DeepSeek(FeedForward, family="deepseek"):
    """The settings of DeepSeek-V3: those of `Transformer` and `FeedForward`, and these.

    Args:
        q_latent: The size of the vector that queries are made from. With None, they are made from the input.
        kv_latent: The same for keys and values.
        head_dim: How many features of a head's query and key are not rotated. The default is `width / heads`.
        rope_dim: How many are. All heads share that part of the key.
        value_dim: The size of a head's value. The default is `head_dim`.
        rope_base: The base of the rotary frequencies.
        rope_scaling: Their stretching for a longer context, as an `ft.nn.RopeScaling`.
        rope_interleave: Whether neighbouring features are paired for rotation.
        yarn_sharpening: With `rope_scaling`, the scores grow by `(1 + this * ln(factor) / 10) ** 2`.
    """

    presets: ClassVar = DEEPSEEKS
    lora_targets: ClassVar = ("q", "kv")
    may_be_zero: ClassVar = (*FeedForward.may_be_zero, "yarn_sharpening")

    norm_eps: float = 1e-6
    q_latent: int | None = None
    kv_latent: int = 64
    head_dim: int | None = None
    rope_dim: int = 16
    value_dim: int | None = None
    rope_base: float = 1e4
    rope_scaling: nn.RopeScaling | None = None
    rope_interleave: bool = True
    yarn_sharpening: float = 0.0

    @property
    def head_size(self) -> int:
        return self.head_dim or super().head_size

    @property
    def value_size(self) -> int:
        return self.value_dim or self.head_size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rope_dim % 2:
            raise UserError(f"Rotary embeddings need an even rope_dim, not {self.rope_dim}.")

    def build(self) -> Model:
        norm, attn = Param(1.0, embed=self.width), attention_params(self)
        blocks = [
            {"attn_norm": norm, "attn": attn, "mlp_norm": norm, "mlp": feed_forward_params(self.at_layer(layer))}
            for layer in range(self.layers)
        ]
        params = {"embed": Param(vocab=self.vocab, embed=self.width), "blocks": blocks, "norm": norm}
        return decoder(self, params, embed, partial(block, attend=attention), head)


def attention_params(c: DeepSeek) -> Tree[Param]:
    def to_heads(size: int, latent: int) -> Param:
        return Param(heads=c.heads, head_dim=size, latent=latent).maps("latent -> heads head_dim")

    queries = {"q": Param(heads=c.heads, head_dim=c.head_size + c.rope_dim, embed=c.width)}
    if c.q_latent:
        queries = {
            "q_down": Param(latent=c.q_latent, embed=c.width),
            "q_norm": Param(1.0, latent=c.q_latent),
            "q": to_heads(c.head_size + c.rope_dim, c.q_latent),
        }
    return queries | {
        "kv_down": Param(latent=c.kv_latent + c.rope_dim, embed=c.width),
        "kv_norm": Param(1.0, latent=c.kv_latent),
        "kv": to_heads(c.head_size + c.value_size, c.kv_latent),
        "o": Param(embed=c.width, heads=c.heads, head_dim=c.value_size),
    }


def attention(c: DeepSeek, p: Tree, x: Tensor, batch: Tree) -> Tensor:
    def turned(y: Tensor) -> Tensor:
        y = rearrange(y, "... (pair two) -> ... (two pair)", two=2) if c.rope_interleave else y
        return nn.rotary(y, nn.positions(x), c.rope_base, c.rope_scaling)

    q = linear(rms_norm(linear(x, p["q_down"]), p["q_norm"], _LATENT_EPS) if c.q_latent else x, p["q"])
    q, q_turning = q.split([c.head_size, c.rope_dim], -1)
    latent, k_turning = linear(x, p["kv_down"]).split([c.kv_latent, c.rope_dim], -1)
    k, v = linear(rms_norm(latent, p["kv_norm"], _LATENT_EPS), p["kv"]).split([c.head_size, c.value_size], -1)
    # Adding zeros gives each head its copy, which under tp lies where that head does.
    k_turned = turned(nn.constrain(k_turning, "batch _ _")[:, :, None]) + torch.zeros_like(q_turning)
    q, k = torch.cat([q, turned(q_turning)], -1), torch.cat([k, k_turned], -1)
    scale = yarn_gain(c.rope_scaling.factor, c.yarn_sharpening) ** 2 / q.shape[-1] ** 0.5 if c.rope_scaling else None
    y = nn.attention(q, k, v, documents=batch.get("documents"), scale=scale)
    return nn.constrain(linear(y, p["o"], inputs=2), "batch seq embed")
