"""The shapes that are measured."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cell:
    """A Llama with an untied head, trained by AdamW with clipping."""

    width: int
    layers: int
    vocab: int
    rows: int
    length: int
    mesh: dict[str, int] = field(default_factory=dict)
    microbatch: int | None = None
    remat: str = "none"

    @property
    def heads(self) -> int:
        return max(4, self.width // (128 if self.width >= 4096 else 64))

    @property
    def ffn(self) -> int:
        return 64 * math.ceil(self.width * 8 / 3 / 64)

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def data_ranks(self) -> int:
        return self.mesh.get("dp", 1) * self.mesh.get("fsdp", 1)

    @property
    def is_large(self) -> bool:
        return self.ranks * self.width * (2 * self.vocab + 12 * self.width * self.layers) > 2e8

    def __str__(self) -> str:
        layout = " x ".join(f"{axis} {size}" for axis, size in self.mesh.items()) or "one rank"
        return f"{self.width} x {self.layers}, {self.vocab:,}; {self.rows} x {self.length:,}; {layout}"


SUITES = {
    "core": [
        Cell(width, layers, vocab, rows, length, mesh)
        for width, layers, rows, length in ((64, 8, 8, 64), (256, 6, 8, 256), (768, 4, 4, 256))
        for vocab in (256, 50257)
        for mesh in ({}, {"fsdp": 2})
    ],
    "parallel": [
        Cell(256, 8, 32000, 16, 256, {"pp": 2}, microbatch=2),
        Cell(256, 8, 32000, 16, 256, {"tp": 2}),
    ],
    "gpu": [Cell(768, 12, 50257, 32, 1024), Cell(4096, 4, 32000, 2, 4096)],
}
