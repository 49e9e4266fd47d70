"""Processes values in groups of a bounded size, working on the next group while the caller writes the last."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

# The size of a group, in characters or tokens: enough for a tokenizer to keep many cores busy.
_GROUP = 1 << 21
_EACH = 64


def in_groups[Each, Result](
    work: Callable[[list[Each]], Result], values: Iterable[Each], size: Callable[[Each], int]
) -> Iterator[Result]:
    """Yields the result of `work` for each group of `values`, in order.

    `work` runs on another thread. Tokenizers release the GIL, so reading continues meanwhile.
    """
    running: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for group in _groups(values, size):
            running.append(pool.submit(work, group))
            if len(running) > 1:
                yield running.popleft().result()
        yield from (each.result() for each in running)


def _groups[Each](values: Iterable[Each], size: Callable[[Each], int]) -> Iterator[list[Each]]:
    group, total = [], 0
    for value in values:
        group.append(value)
        if (total := total + size(value) + _EACH) >= _GROUP:
            yield group
            group, total = [], 0
    if group:
        yield group
