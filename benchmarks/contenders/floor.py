"""The step's products and nothing else, on all cores, from the library that ftrain would use.

Operands are laid out as that library likes best. Attention's are counted as half of a
full square's, and run as large products of as many operations.
"""

import torch

from ftrain.backends.cpu.host import fastest_products, keep_freed_memory

_HEAD_TILE = 2048


def build(cell, variant):
    keep_freed_memory()
    rows = cell.rows * cell.length
    tiles = -(-cell.vocab // _HEAD_TILE)
    kv = cell.width * (cell.kv_heads or cell.heads) // cell.heads
    repeats = [
        (rows, cell.width, 2 * cell.layers),
        (rows, kv, 2 * cell.layers),
        (rows, cell.length // 2, 2 * cell.layers),
        (rows, cell.ffn, (2 if cell.family == "gpt2" else 3) * cell.layers * (not cell.experts)),
        (round(rows * cell.targets), 8 * -(-cell.vocab // (8 * tiles)), tiles),
    ]
    if cell.experts:
        repeats += [
            (rows * 8 // cell.experts, cell.ffn, 3 * cell.experts * cell.layers),
            (rows, cell.experts, cell.layers),
        ]
    work = []
    for tokens, size, count in repeats:
        shapes = (tokens, cell.width, size), (tokens, size, cell.width), (size, tokens, cell.width)
        for m, k, n in shapes[: cell.products]:
            work += [[torch.randn(shape) for shape in ((m, k), (k, n))]] * count

    @fastest_products()
    def multiply(tokens, targets):
        for a, b in work:
            last = a @ b
        return last[0, 0]

    return multiply
