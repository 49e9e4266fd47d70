"""The layers that GPT-2 and BERT share: LayerNorm, biases everywhere, GELU and learned positions."""

from dataclasses import dataclass
from math import sqrt

from torch import Tensor
from torch.nn.functional import gelu

from ftrain import nn
from ftrain.core.param import Param, normal
from ftrain.core.tree import Tree
from ftrain.models.transformer import Transformer
from ftrain.nn import constrain, linear


@dataclass(frozen=True, kw_only=True)
class Classic(Transformer):
    """The settings that GPT-2 and BERT share. `context` is the number of learned positions."""

    context: int = 1024

    @property
    def ffn_size(self) -> int:
        return self.ffn or 4 * self.width


def norm_params(c: Classic) -> Tree[Param]:
    return {"weight": Param(1.0, embed=c.width), "bias": Param(0.0, embed=c.width)}


def block_params(c: Classic) -> Tree[Param]:
    heads = {"heads": c.heads, "head_dim": c.head_size}
    residual = normal(0.02 / sqrt(2 * c.layers))
    return {
        "attn_norm": norm_params(c),
        "attn": {
            **{name: Param(**heads, embed=c.width) for name in "qkv"},
            **{f"{name}_bias": Param(0.0, **heads) for name in "qkv"},
            "o": Param(residual, embed=c.width, **heads),
            "o_bias": Param(0.0, embed=c.width),
        },
        "mlp_norm": norm_params(c),
        "mlp": {
            "up": Param(mlp=c.ffn_size, embed=c.width),
            "up_bias": Param(0.0, mlp=c.ffn_size),
            "down": Param(residual, embed=c.width, mlp=c.ffn_size),
            "down_bias": Param(0.0, embed=c.width),
        },
    }


def norm(c: Classic, p: Tree, x: Tensor) -> Tensor:
    return nn.layer_norm(x, p["weight"], p["bias"], c.norm_eps)


def words_and_places(c: Classic, p: Tree, batch: Tree, first_position: int = 0) -> Tensor:
    """Returns the sum of the token embeddings and the learned position embeddings, [batch, seq, embed]."""
    words = constrain(nn.embedding(batch["tokens"], p["embed"]), "batch seq embed")
    places = nn.positions(words, limit=c.context, documents=batch.get("documents"))
    return words + nn.embedding(places + first_position, p["positions"])


def attention(p: Tree, x: Tensor, batch: Tree, causal: bool) -> Tensor:
    q, k, v = (linear(x, p[name], p[f"{name}_bias"]) for name in "qkv")
    y = nn.attention(q, k, v, causal=causal, documents=batch.get("documents"))
    return constrain(linear(y, p["o"], p["o_bias"], inputs=2), "batch seq embed")


def mlp(p: Tree, x: Tensor, approximate: str) -> Tensor:
    hidden = gelu(linear(x, p["up"], p["up_bias"]), approximate=approximate)
    return constrain(linear(hidden, p["down"], p["down_bias"]), "batch seq embed")
