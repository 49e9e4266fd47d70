"""GPT-2: learned positions, LayerNorm, biases, and a head tied to the embedding."""

from dataclasses import dataclass
from math import sqrt

from torch import Tensor
from torch.nn.functional import gelu

from ftrain import nn
from ftrain.core.model import Model
from ftrain.core.param import Param, normal
from ftrain.core.tree import Tree
from ftrain.models.decoder import Decoder, chain
from ftrain.nn import constrain, dropout, linear


@dataclass(frozen=True, kw_only=True)
class Gpt2(Decoder):
    tie: bool = True
    context: int = 1024

    @property
    def ffn_size(self) -> int:
        return self.ffn or 4 * self.width

    def build(self) -> Model:
        params = {
            "embed": Param(vocab=self.vocab, embed=self.width),
            "positions": Param(position=self.context, embed=self.width),
            "blocks": [block_params(self) for _ in range(self.layers)],
            "norm": norm_params(self),
        }
        return chain(self, params, embed, block, head)


def norm_params(c: Gpt2) -> Tree[Param]:
    return {"weight": Param(1.0, embed=c.width), "bias": Param(0.0, embed=c.width)}


def block_params(c: Gpt2) -> Tree[Param]:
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


def norm(c: Gpt2, p: Tree, x: Tensor) -> Tensor:
    return nn.layer_norm(x, p["weight"], p["bias"], c.norm_eps)


def attention(p: Tree, x: Tensor, batch: Tree) -> Tensor:
    q, k, v = (linear(x, p[name], p[f"{name}_bias"]) for name in "qkv")
    y = nn.attention(q, k, v, documents=batch.get("documents"))
    return constrain(linear(y, p["o"], p["o_bias"], inputs=2), "batch seq embed")


def mlp(p: Tree, x: Tensor) -> Tensor:
    hidden = gelu(linear(x, p["up"], p["up_bias"]), approximate="tanh")
    return constrain(linear(hidden, p["down"], p["down_bias"]), "batch seq embed")


def embed(c: Gpt2, p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tensor:
    words = constrain(nn.embedding(batch["tokens"], p["embed"]), "batch seq embed")
    places = nn.embedding(nn.positions(words, limit=c.context), p["positions"])
    return dropout(words + places, c.dropout, key)


def block(c: Gpt2, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    x = x + dropout(attention(p["attn"], norm(c, p["attn_norm"], x), batch), c.dropout, key, "attn")
    return x + dropout(mlp(p["mlp"], norm(c, p["mlp_norm"], x)), c.dropout, key, "mlp")


def head(c: Gpt2, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> tuple[Tensor, Tensor]:
    return nn.cross_entropy(norm(c, p["norm"], x), p["head"], batch["targets"])
