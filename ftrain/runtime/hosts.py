"""Small messages between the ranks' hosts, at a cost that does not grow with the number of ranks.

They travel along a binary tree, on a gloo group that connects only the ranks that talk. No device waits for them.
"""

import math
import os
import pickle
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache
from itertools import count
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from ftrain.core.errors import RunError, UserError
from ftrain.core.torch_internals import default_store

TIMEOUT_SECONDS = 1800.0
LAZY_GLOO = {"TORCH_GLOO_LAZY_INIT": "1"}

# torch's store takes values of up to 8 MiB.
_CHUNK = 4 << 20

Value = TypeVar("Value")


class Hosts:
    """Collectives of Python objects between the ranks' hosts.

    Every rank must make the same calls, from one thread. With no group, there is one rank.
    """

    def __init__(self, group: Any = None) -> None:
        self._group, self._questions = group, count()
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self.timeout = timedelta(seconds=TIMEOUT_SECONDS)

    def broadcast(self, value: Value) -> Value:
        """Returns rank 0's `value` on every rank."""
        value = self._receive((self.rank - 1) // 2) if self.rank else value
        for child in self._children():
            self._send(value, child)
        return value

    def combine(self, value: Value, merge: Callable[[Value, Value], Value]) -> Value:
        """Returns, on every rank, all ranks' values reduced by `merge`."""
        for child in self._children():
            value = merge(value, self._receive(child))
        if self.rank:
            self._send(value, (self.rank - 1) // 2)
        return self.broadcast(value)

    def largest(self, *values: Any) -> list[Any]:
        """Returns the maximum of each of `values` over all ranks."""
        return self.combine(list(values), lambda ours, theirs: list(map(max, ours, theirs)))

    def on_all(self, work: Callable[[], Value]) -> Value:
        """Returns this rank's result of `work`. An error on any rank is raised on all, so none is left waiting."""
        result, error = self.attempt(work)
        if error:
            raise error
        return result

    def attempt(self, work: Callable[[], Value], patience: float = math.inf) -> tuple[Value, Exception | None]:
        """Runs `work` on every rank, and returns this rank's result and one error from any rank, or None.

        A rank that has failed waits at most `patience` seconds for the others.
        """
        (result, error), usual = _outcome(work), self.timeout
        self.timeout = timedelta(seconds=min(patience if error else math.inf, usual.total_seconds()))
        try:
            first = self.combine(error and _portable(error), lambda ours, theirs: ours or theirs)
        except RuntimeError as silence:
            raise error or silence from None
        finally:
            self.timeout = usual
        return result, error if error and repr(_portable(error)) == repr(first) else first

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Runs `work` on rank 0 alone, and on every rank returns its result or raises its error."""
        result, error = _outcome(work if self.rank == 0 else lambda: None)
        result, shared = self.broadcast((result, error and _portable(error)))
        if shared:
            raise error or shared
        return result

    def ask_first(self, question: Any, answer: Callable[[Any], Value]) -> Value:
        """Returns rank 0's `answer` to this rank's `question`.

        Both go through torch's store, so no rank relays them.
        """
        if self.size == 1:
            return answer(question)
        key = f"ftrain/{self._group.group_name}/{next(self._questions)}"
        if self.rank:
            _put(f"{key}/asked/{self.rank}", question)

        def answer_all() -> None:
            for rank in range(1, self.size):
                _put(f"{key}/answered/{rank}", answer(_take(f"{key}/asked/{rank}")))

        self.on_first(answer_all)
        return _take(f"{key}/answered/{self.rank}") if self.rank else answer(question)

    def _children(self) -> Iterator[int]:
        return (child for child in (2 * self.rank + 1, 2 * self.rank + 2) if child < self.size)

    def _send(self, value: Any, rank: int) -> None:
        content = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for part in (torch.tensor([len(content)]), content):
            self._group.send([part], rank, 0).wait(self.timeout)

    def _receive(self, rank: int) -> Any:
        self._group.recv([size := torch.zeros(1, dtype=torch.int64)], rank, 0).wait(self.timeout)
        self._group.recv([content := torch.empty(int(size), dtype=torch.uint8)], rank, 0).wait(self.timeout)
        # It comes from another rank of this run, as with torch's own collectives of objects.
        return pickle.loads(content.numpy().data)


def hosts(is_distributed: bool = True, purpose: str = "main") -> Hosts:
    """Returns the Hosts of torch's process group, or those of one rank if not `is_distributed`.

    Each `purpose` has a group of its own. All ranks must first ask for one at the same point.
    """
    return _connected(dist.group.WORLD, purpose) if is_distributed else Hosts()


def forget_hosts() -> None:
    """Drops the cached Hosts, for when torch's process group ends."""
    _connected.cache_clear()


@cache
def _connected(world: object, purpose: str) -> Hosts:
    with mock.patch.dict(os.environ, LAZY_GLOO):
        made = Hosts(dist.new_group(backend="gloo"))
    # Connecting takes the launcher's store, which may be gone by the time of the last save.
    made.largest(0)
    return made


def _outcome(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return None, error


def _portable(error: Exception) -> Exception:
    """Returns an error that can be sent to other ranks. Other libraries' errors may not survive pickling."""
    is_plain = isinstance(error, UserError | RunError) or type(error).__module__ == "builtins"
    return error if is_plain else OSError(repr(error))


def _put(key: str, value: Any) -> None:
    content, store = pickle.dumps(value), default_store()
    starts = range(0, len(content), _CHUNK)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", content[start : start + _CHUNK])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def _take(key: str) -> Any:
    store = default_store()
    keys = [f"{key}/{number}" for number in range(int(store.get(key)))]
    content = b"".join(map(store.get, keys))
    for each in (key, *keys):
        store.delete_key(each)
    return pickle.loads(content)
