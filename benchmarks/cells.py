"""The shapes that are measured."""

import math
import random
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Cell:
    """A Llama with an untied head unless it says otherwise, trained by AdamW with clipping."""

    width: int
    layers: int
    vocab: int
    rows: int
    length: int
    mesh: dict[str, int] = field(default_factory=dict)
    microbatch: int | None = None
    remat: str = "none"
    family: str = "llama"
    kv_heads: int | None = None
    tie: bool = False
    products: int = 3
    """For each weight: 1 with no gradient, and 2 if it is frozen."""
    targets: float = 1.0
    """The share of the tokens that carry a loss."""
    experts: int = 0
    """With these, it is a Qwen3-MoE whose tokens take 8 experts each, of 3/8 of the width as in Qwen3-30B-A3B."""

    @property
    def heads(self) -> int:
        return max(4, self.width // (128 if self.width >= 4096 else 64))

    @property
    def ffn(self) -> int:
        if self.experts:
            return self.width * 3 // 8
        return 4 * self.width if self.family == "gpt2" else 64 * math.ceil(self.width * 8 / 3 / 64)

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values()) // self.mesh.get("ep", 1)

    @property
    def data_ranks(self) -> int:
        return self.mesh.get("dp", 1) * self.mesh.get("fsdp", 1)

    @property
    def microbatches(self) -> int:
        return self.rows // self.data_ranks // self.microbatch if self.microbatch else 1

    @property
    def is_large(self) -> bool:
        return self.ranks * self.width * (2 * self.vocab + 12 * self.width * self.layers) > 2e8

    def __str__(self) -> str:
        layout = " x ".join(f"{axis} {size}" for axis, size in self.mesh.items()) or "one rank"
        rows = f"{self.rows} x {self.length:,}" + f" in {self.microbatches}" * (self.microbatches > 1)
        kind = f"{self.experts} experts, " if self.experts else "GPT-2 " * (self.family == "gpt2")
        return f"{kind}{self.width} x {self.layers}, {self.vocab:,}; {rows}; {layout}"


def on(cell, *axes):
    return [replace(cell, mesh={axis: 2} if axis else {}) for axis in axes]


def drawn(seed):
    r = random.Random(seed)
    sizes = r.choice([128, 192, 320, 384, 512]), r.randint(2, 8), r.choice([1000, 8192, 16000, 49152])
    return on(Cell(*sizes, r.choice([2, 4, 6]), r.choice([96, 192, 384, 512])), r.choice(["", "dp", "fsdp"]))[0]


SUITES = {
    "matrix": [
        *on(Cell(64, 8, 259, 8, 64), "", "fsdp", "tp"),
        *on(Cell(256, 6, 50257, 8, 256), "", "dp", "fsdp", "tp"),
        *on(Cell(256, 6, 50257, 16, 256, microbatch=1), "", "fsdp", "pp"),
        *on(Cell(256, 4, 32000, 2, 2048), "", "fsdp"),
        *on(Cell(768, 12, 50257, 4, 256, family="gpt2", tie=True), "", "dp", "fsdp", "tp"),
        *on(Cell(576, 30, 49152, 4, 256, kv_heads=3, tie=True), "", "fsdp"),
    ],
    "fresh": [drawn(seed) for seed in range(100, 105)],
    "experts": [
        replace(cell, mesh=mesh)
        for cell in (Cell(256, 4, 8192, 8, 256, experts=64), Cell(512, 2, 8192, 8, 512, experts=64))
        for mesh in ({}, {"fsdp": 2, "ep": 2})
    ],
}
