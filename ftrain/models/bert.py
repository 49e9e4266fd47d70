"""BERT and RoBERTa as classifiers: attention both ways, a norm after each branch, a head on the first token."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ftrain import nn
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.param import Param
from ftrain.core.tree import Tree
from ftrain.models.classic import Classic, attention, block_params, mlp, norm, norm_params, words_and_places
from ftrain.models.transformer import chain
from ftrain.nn import dropout, linear


@dataclass(frozen=True, kw_only=True)
class Bert(Classic, family="bert"):
    """The settings of BERT and RoBERTa as classifiers: those of `Transformer`, and these. `build()` makes the Model.

    `ffn` defaults to 4 times `width`, `tie` is refused, and without `classes` there are two.

    Args:
        context: The number of learned positions, and so the longest row.
        norm_eps: What LayerNorm adds to the variance.
        token_types: The number of segment ids, which the batch gives as `types`, [batch, seq].
        roberta: Whether positions are numbered from 2, as RoBERTa's are.
    """

    presets: ClassVar = {
        "bert-base": dict(layers=12, width=768, heads=12, vocab=30522, dropout=0.1),
        "roberta-base": dict(
            layers=12, width=768, heads=12, vocab=50265, dropout=0.1, norm_eps=1e-5, token_types=1, roberta=True
        ),
    }
    is_encoder: ClassVar[bool] = True

    context: int = 512
    norm_eps: float = 1e-12
    token_types: int = 2
    roberta: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tie:
            raise UserError("BERT's head is over classes, so it cannot be tied to the embedding. Remove tie.")

    @property
    def first_position(self) -> int:
        return 2 if self.roberta else 0

    def build(self) -> Model:
        classes = len(self.classes or "01")
        params = {
            "embed": Param(vocab=self.vocab, embed=self.width),
            "positions": Param(position=self.first_position + self.context, embed=self.width),
            "types": Param(type=self.token_types, embed=self.width),
            "embed_norm": norm_params(self),
            "blocks": [block_params(self) for _ in range(self.layers)],
            "head": {
                "pool": Param(pooled=self.width, embed=self.width),
                "pool_bias": Param(0.0, pooled=self.width),
                "out": Param(classes=classes, pooled=self.width),
                "out_bias": Param(0.0, classes=classes),
            },
        }
        return chain(self, params, embed, block, head, "head")


def embed(c: Bert, p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tensor:
    is_paired = "types" in batch and c.token_types > 1
    types = nn.embedding(batch["types"], p["types"]) if is_paired else p["types"][0]
    summed = words_and_places(c, p, batch, c.first_position) + types
    return dropout(norm(c, p["embed_norm"], summed), c.dropout, key)


def block(c: Bert, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    x = norm(c, p["attn_norm"], x + dropout(attention(p["attn"], x, batch, causal=False), c.dropout, key, "attn"))
    return norm(c, p["mlp_norm"], x + dropout(mlp(p["mlp"], x, approximate="none"), c.dropout, key, "mlp"))


def head(c: Bert, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    pooled = dropout(linear(x, p["pool"], p["pool_bias"]).tanh(), c.dropout, key)
    return linear(pooled, p["out"], p["out_bias"])
