"""The steps that are measured on a GPU. All are trained by AdamW with clipping, from fp32 weights unless stated."""

from dataclasses import dataclass, field, replace

import torch

import ftrain as ft


@dataclass(frozen=True)
class Job:
    family: str
    sizes: dict
    rows: int
    length: int
    options: dict = field(default_factory=dict)
    lora_rank: int = 0
    is_packed: bool = False
    """With examples of 256 tokens on average, and a loss on about 40% of the tokens."""
    peers: tuple[str, ...] = ()
    target: float = 0
    """Our speed over the fastest peer's."""
    task: str = "train"
    """Or "dpo"; or "sample", which continues `rows` prompts by `length` tokens each."""

    @property
    def config(self):
        return ft.models.preset(self.family, **self.sizes).config

    @property
    def microbatch(self):
        return self.options.get("microbatch", self.rows)

    def model(self):
        model = self.config.build()
        return ft.models.lora(model, self.lora_rank, self.lora_rank, targets=["all"]) if self.lora_rank else model

    def optimizer(self):
        return ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.adamw(3e-4))

    def batch(self, seed):
        """Low ids are the commonest, as in text."""
        random, shape = torch.Generator().manual_seed(seed), (self.rows, self.length)
        ids = (self.config.vocab * torch.rand(self.rows, self.length + 1, generator=random) ** 3).long()
        targets = ids[:, 1:] % len(self.config.classes or range(self.config.vocab))
        batch = {"tokens": ids[:, :-1].contiguous(), "targets": targets}
        if self.is_packed:
            batch["documents"] = (torch.rand(shape, generator=random) < 1 / 256).cumsum(1)
            targets[torch.rand(shape, generator=random) < 0.6] = -100
        return batch


def _llama(layers, width, heads, kv_heads, ffn, vocab, tie):
    return {
        "layers": layers,
        "width": width,
        "heads": heads,
        "kv_heads": kv_heads,
        "ffn": ffn,
        "vocab": vocab,
        "tie": tie,
    }


_SMOLLM2, _LLAMA_1B = _llama(30, 576, 9, 3, 1536, 49152, True), _llama(16, 2048, 32, 8, 8192, 128256, True)
_TWO_LAYERS = {"layers": 2, "heads": 16, "vocab": 32000}
_PURE = {"microbatch": 2, "precision": "bf16-pure"}
_BLOCKS = Job("llama2-7b", {"layers": 4}, 8, 4096, {"microbatch": 1}, peers=("plain",), target=1.16)

JOBS = {
    "7b-blocks": _BLOCKS,
    "7b-blocks-fp8": replace(_BLOCKS, options={"microbatch": 1, "precision": "fp8"}, peers=(), target=1.6),
    "lora-1b": Job("llama", _LLAMA_1B, 4, 2048, {}, 16, True, ("compiled", "liger"), 1.4),
    "experts": Job("qwen3-30b-a3b", _TWO_LAYERS, 8, 4096, _PURE, peers=("compiled",), target=1.5),
    "gpt2": Job("gpt2", {"vocab": 50257}, 32, 1024, peers=("plain-whole", "plain-graphs"), target=1.15),
    "smollm2": Job("llama", _SMOLLM2, 8, 512, peers=("plain-graphs", "liger"), target=1.2),
    "tiny": Job("llama", _llama(4, 128, 4, 4, 384, 259, False), 16, 128, peers=("plain-graphs",), target=3),
    "dpo": Job("llama", _SMOLLM2, 4, 2048, lora_rank=16, peers=("peft",), target=2, task="dpo"),
    "sample": Job("llama", _SMOLLM2, 32, 128, peers=("generate", "generate-compiled"), target=1.5, task="sample"),
}
"""The most important come first."""

SPECS = {
    "tiny": ("specs/tiny.toml", 150, ""),
    "gpt2": ("specs/gpt2_124m.toml", 4, ""),
    "7b": ("specs/llama_7b.toml", 4, "train.precision=bf16-pure train.remat=selective train.batch=4"),
}
"""The jobs that are timed through `ftrain run`: the spec, the number of steps to time, and the changes to the spec."""

GIB = {
    "7b-blocks": 26,
    "7b-blocks-fp8": 28,
    "lora-1b": 19,
    "experts": 30,
    "gpt2": 26,
    "smollm2": 10,
    "tiny": 2,
    "dpo": 26,
    "sample": 3,
    "7b": 77,
}
"""The GPU memory that each contender of a job is given."""

_SMALL = {"layers": 2, "width": 512, "heads": 8, "vocab": 32000, "dropout": 0.1}

SHIPPED = {
    "mistral": Job("llama", _SMALL | {"kv_heads": 2, "window": 256}, 4, 1024, {"remat": "full"}),
    "qwen2": Job("llama", _SMALL | {"qkv_bias": True}, 4, 1024, {"precision": "bf16-pure"}, is_packed=True),
    "qwen3": Job("llama", _SMALL | {"qk_norm": True}, 4, 1024, {"precision": "fp16", "remat": "selective"}),
    "bert": Job("bert", _SMALL | {"classes": ("a", "b")}, 8, 512, is_packed=True),
    "gemma": Job("gemma", _SMALL | {"window": 256, "global_layers": (1,)}, 4, 1024, is_packed=True),
    "deepseek": Job("deepseek", _SMALL | {"experts": 8, "shared_experts": 1, "bias_rate": 1e-3}, 4, 1024),
}
"""The other families and settings, which are only compiled."""
