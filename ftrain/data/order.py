"""Which row is at which position of a run: a function of the seed, so a resume needs only the position."""

from collections.abc import Iterable

from xxhash import xxh3_64_intdigest

from ftrain.core.keys import seed_of

_ROUNDS = 6


def row_numbers(positions: Iterable[int], count: int, seed: int, shuffle: bool) -> list[int]:
    """Each epoch of `count` positions takes every row once; when shuffled, each in an order of its own."""
    places = (divmod(position, count) for position in positions)
    return [_permuted(index, count, seed_of(seed, "epoch", epoch)) if shuffle else index for epoch, index in places]


def _permuted(index: int, count: int, key: int) -> int:
    """A Feistel network permutes a power of four; following it until it lands below `count` permutes those."""
    half = max(1, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for round in range(_ROUNDS):
            left, right = right, left ^ (xxh3_64_intdigest(b"%d %d %d" % (key, round, right)) & mask)
        index = left << half | right
        if index < count:
            return index
