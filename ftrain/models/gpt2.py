"""GPT-2: a norm before each branch, and a head tied to the embedding."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ftrain.core.model import Model
from ftrain.core.param import Param
from ftrain.core.tree import Tree
from ftrain.models.classic import Classic, attention, block_params, mlp, norm, norm_params, words_and_places
from ftrain.models.transformer import decoder
from ftrain.nn import Logits, dropout


@dataclass(frozen=True, kw_only=True)
class Gpt2(Classic, family="gpt2"):
    """The settings of GPT-2: those of `Transformer`, and these. `build()` makes the Model.

    `ffn` defaults to 4 times `width`.

    Args:
        context: The number of learned positions, and so the longest row.
        tie: Whether the head is the embedding, as it is by default.
    """

    presets: ClassVar = {
        name: dict(layers=layers, heads=heads, width=64 * heads, vocab=50257)
        for size, layers, heads in (("", 12, 12), ("-medium", 24, 16), ("-large", 36, 20), ("-xl", 48, 25))
        for name in (f"gpt2{size}", f"d{layers}")
    }

    tie: bool = True

    def build(self) -> Model:
        params = {
            "embed": Param(vocab=self.vocab, embed=self.width),
            "positions": Param(position=self.context, embed=self.width),
            "blocks": [block_params(self) for _ in range(self.layers)],
            "norm": norm_params(self),
        }
        return decoder(self, params, embed, block, head)


def embed(c: Gpt2, p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tensor:
    return dropout(words_and_places(c, p, batch), c.dropout, key)


def block(c: Gpt2, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    x = x + dropout(attention(p["attn"], norm(c, p["attn_norm"], x), batch, causal=True), c.dropout, key, "attn")
    return x + dropout(mlp(p["mlp"], norm(c, p["mlp_norm"], x), approximate="tanh"), c.dropout, key, "mlp")


def head(c: Gpt2, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Logits:
    return Logits(norm(c, p["norm"], x), p["head"])
