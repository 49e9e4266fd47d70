"""Llama, and as its settings Mistral (a window), Qwen2 (biases) and Qwen3 (query and key norms)."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import silu

from ftrain import nn
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.param import Param
from ftrain.core.tree import Tree
from ftrain.models.transformer import Transformer, decoder
from ftrain.nn import constrain, dropout, linear, rms_norm


@dataclass(frozen=True, kw_only=True)
class Llama(Transformer, family="llama"):
    """The settings of Llama and its relatives: those of `Transformer`, and these. `build()` makes the Model.

    `ffn` defaults to 8/3 of `width`, rounded up to a multiple of 64.

    Args:
        kv_heads: The number of key-value heads, which must divide `heads`. The default is `heads`.
        head_dim: The size of a head, which must be even. The default is `width / heads`.
        rope_base: The base of the rotary frequencies.
        rope_scaling: Llama 3's scaling of those, as an `ft.nn.RopeScaling`.
        window: How many tokens each token attends to, itself included (Mistral). None is no limit.
        qkv_bias: Whether the query, key and value projections have biases (Qwen2).
        qk_norm: Whether each head's queries and keys are RMS-normalized (Qwen3).
    """

    presets: ClassVar = {
        "llama-micro": dict(layers=5, width=192, heads=4, ffn=512, vocab=256),
        "llama2-7b": dict(layers=32, width=4096, heads=32, ffn=11008, vocab=32000),
        "llama2-13b": dict(layers=40, width=5120, heads=40, ffn=13824, vocab=32000),
        "llama2-70b": dict(layers=80, width=8192, heads=64, kv_heads=8, ffn=28672, vocab=32000),
        "llama3-8b": dict(layers=32, width=4096, heads=32, kv_heads=8, ffn=14336, vocab=128256, rope_base=5e5),
    }

    kv_heads: int | None = None
    head_dim: int | None = None
    rope_base: float = 1e4
    rope_scaling: nn.RopeScaling | None = None
    window: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.head_dim or super().head_size

    @property
    def ffn_size(self) -> int:
        return self.ffn or 64 * -(-self.width * 8 // (3 * 64))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_head_count:
            raise UserError(f"kv_heads = {self.kv_heads} must divide heads = {self.heads}.")
        if self.head_size % 2:
            raise UserError(f"Rotary embeddings need an even head size, not {self.head_size}. Change heads.")

    def build(self) -> Model:
        params = {
            "embed": Param(vocab=self.vocab, embed=self.width),
            "blocks": [block_params(self) for _ in range(self.layers)],
            "norm": Param(1.0, embed=self.width),
        }
        return decoder(self, params, embed, block, head)


def block_params(c: Llama) -> Tree[Param]:
    q = {"heads": c.heads, "head_dim": c.head_size}
    kv = {"kv_heads": c.kv_head_count, "head_dim": c.head_size}
    attn = {
        "q": Param(**q, embed=c.width),
        "k": Param(**kv, embed=c.width),
        "v": Param(**kv, embed=c.width),
        "o": Param(embed=c.width, **q),
    }
    if c.qkv_bias:
        attn |= {"q_bias": Param(0.0, **q), "k_bias": Param(0.0, **kv), "v_bias": Param(0.0, **kv)}
    if c.qk_norm:
        attn |= {"q_norm": Param(1.0, head_dim=c.head_size), "k_norm": Param(1.0, head_dim=c.head_size)}
    return {
        "attn_norm": Param(1.0, embed=c.width),
        "attn": attn,
        "mlp_norm": Param(1.0, embed=c.width),
        "mlp": {
            "gate": Param(mlp=c.ffn_size, embed=c.width),
            "up": Param(mlp=c.ffn_size, embed=c.width),
            "down": Param(embed=c.width, mlp=c.ffn_size),
        },
    }


def attention(c: Llama, p: Tree, x: Tensor, batch: Tree) -> Tensor:
    q, k, v = (linear(x, p[name], p.get(f"{name}_bias")) for name in "qkv")
    if c.qk_norm:
        q, k = rms_norm(q, p["q_norm"], c.norm_eps), rms_norm(k, p["k_norm"], c.norm_eps)
    q, k = (nn.rotary(y, nn.positions(x), c.rope_base, c.rope_scaling) for y in (q, k))
    y = nn.attention(q, k, v, window=c.window, documents=batch.get("documents"))
    return constrain(linear(y, p["o"], inputs=2), "batch seq embed")


def mlp(p: Tree, x: Tensor) -> Tensor:
    hidden = silu(linear(x, p["gate"])) * linear(x, p["up"])
    return constrain(linear(hidden, p["down"]), "batch seq embed")


def embed(c: Llama, p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tensor:
    return dropout(constrain(nn.embedding(batch["tokens"], p["embed"]), "batch seq embed"), c.dropout, key)


def block(c: Llama, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    y = attention(c, p["attn"], rms_norm(x, p["attn_norm"], c.norm_eps), batch)
    x = x + dropout(y, c.dropout, key, "attn")
    y = mlp(p["mlp"], rms_norm(x, p["mlp_norm"], c.norm_eps))
    return x + dropout(y, c.dropout, key, "mlp")


def head(c: Llama, p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> nn.Logits:
    return nn.Logits(rms_norm(x, p["norm"], c.norm_eps), p["head"])
