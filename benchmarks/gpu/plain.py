"""The peer: a decoder as speed-minded trainers write it in plain PyTorch.

Its projections are fused, its vocabulary is padded, and its residual stream is bf16, as under FSDP2.
"""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, c, is_gpt2):
        super().__init__()
        kv_heads, norm = getattr(c, "kv_head_count", c.heads), nn.LayerNorm if is_gpt2 else nn.RMSNorm
        self.heads, self.is_gpt2 = [c.heads, kv_heads, kv_heads], is_gpt2
        self.attn_norm, self.mlp_norm = norm(c.width), norm(c.width)
        self.qkv = nn.Linear(c.width, sum(self.heads) * c.head_size, is_gpt2)
        self.o = nn.Linear(c.width, c.width, is_gpt2)
        self.up = nn.Linear(c.width, c.ffn_size * (1 if is_gpt2 else 2), is_gpt2)
        self.down = nn.Linear(c.ffn_size, c.width, is_gpt2)

    def forward(self, x, turn):
        q, k, v = self.qkv(self.attn_norm(x.float())).unflatten(2, (sum(self.heads), -1)).split(self.heads, 2)
        if not self.is_gpt2:
            q, k = _rotated(q, *turn), _rotated(k, *turn)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.heads[0] != self.heads[1])
        x = x + self.o(y.transpose(1, 2).flatten(2))
        hidden = self.up(self.mlp_norm(x.float()))
        if self.is_gpt2:
            return x + self.down(F.gelu(hidden, approximate="tanh"))
        gate, up = hidden.chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def _rotated(x, cos, sin):
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Head(nn.Module):
    def __init__(self, norm, weight):
        super().__init__()
        self.norm, self.weight = norm, weight

    def forward(self, x, targets):
        return F.cross_entropy(F.linear(self.norm(x.float()), self.weight).flatten(0, 1).float(), targets.flatten())


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        c, is_gpt2 = job.config, job.family == "gpt2"
        self.embed = nn.Embedding(c.vocab + -c.vocab % 128, c.width)
        self.places = nn.Parameter(torch.empty(job.length, c.width)) if is_gpt2 else None
        self.blocks = nn.ModuleList(Block(c, is_gpt2) for _ in range(c.layers))
        weight = self.embed.weight if c.tie else nn.Parameter(torch.empty_like(self.embed.weight))
        self.head = Head((nn.LayerNorm if is_gpt2 else nn.RMSNorm)(c.width), weight)
        for matrix in (each for each in self.parameters() if each.ndim > 1):
            nn.init.normal_(matrix, std=0.02)
        angles = torch.arange(job.length)[:, None, None] * 1e4 ** -(torch.arange(0, c.head_size, 2) / c.head_size)
        self.turn = nn.Buffer(torch.stack([angles.cos(), angles.sin()]))

    def forward(self, tokens, targets):
        x = (self.embed(tokens) if self.places is None else self.embed(tokens) + self.places).bfloat16()
        for block in self.blocks:
            x = block(x, self.turn.unbind())
        return self.head(x, targets)
