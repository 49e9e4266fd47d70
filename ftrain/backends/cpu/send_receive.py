"""Collectives built from sends and receives, which gloo runs several times as fast as its own."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ftrain.backends.collectives import SWAP, Finish, Group, Wire
from ftrain.backends.operators import BLOCKING_COLLECTIVES, Work, operator
from ftrain.core.nodes import value
from ftrain.core.torch_internals import collectives, cpu_timeout, process_group

# Up to this many elements received, one round of sends and receives beats the two of gloo's all-reduce.
_SMALL = 1 << 17
# A pipeline's own sends have tag 0.
_TAG = 1


class SendReceiveGroup(Group):
    """A group whose collectives are sends and receives between each pair of ranks, except large all-reduces."""

    def start_all_gather(self, x: Tensor, stacked: Tensor | None = None) -> Finish:
        x = x.contiguous()
        rows = x.new_empty(self.size, *x.shape) if stacked is None else stacked
        own, wait = self._start_transfers([x] * self.size, lambda peer, _: rows[peer])
        rows[own].copy_(x)
        return lambda: wait() or rows

    def start_reduce_scatter(self, parts: Tensor) -> Finish:
        parts = parts.contiguous()
        theirs = parts.new_empty(self.size - 1, *parts.shape[1:])
        own, wait = self._start_transfers(parts.unbind(), lambda _, number: theirs[number])
        return lambda: wait() or (theirs[0] if self.size == 2 else theirs.sum(0)).add_(parts[own])

    def start_all_reduce(self, x: Tensor) -> Finish:
        if self.all_reduce_wire(x.numel()).op != SWAP:
            return super().start_all_reduce(x)
        finish = self.start_all_gather(x)
        return lambda: finish().sum(0, dtype=x.dtype)

    def all_gather_wire(self, numel: int) -> Wire:
        return Wire(SWAP, numel, numel * self.size, self.size - 1)

    def reduce_scatter_wire(self, numel: int) -> Wire:
        return Wire(SWAP, numel, numel * (2 * self.size - 1), self.size - 1)

    def all_reduce_wire(self, numel: int) -> Wire:
        is_small = numel * (self.size - 1) <= _SMALL
        return Wire(SWAP, numel, numel * (1 + self.size), self.size - 1) if is_small else super().all_reduce_wire(numel)

    def _start_transfers(
        self, outgoing: Sequence[Tensor], place: Callable[[int, int], Tensor]
    ) -> tuple[int, Callable[[], Any]]:
        """Starts a send to and a receive from every peer. Returns this rank's index and a function that waits.

        `place(peer's rank, its number among the peers)` gives the tensor to receive into.
        """
        ranks = process_group(self.name)
        own = ranks.rank()
        peers = [(own + shift) % self.size for shift in range(1, self.size)]
        works = [ranks.recv([place(peer, number)], peer, _TAG) for number, peer in enumerate(peers)]
        works += [ranks.send([outgoing[peer]], peer, _TAG) for peer in peers]

        def wait() -> None:
            while works:
                works.pop().wait(cpu_timeout(ranks))

        return own, wait


def _by_send_receive(x: Tensor, kind: str, reduction: str, size: int, name: str, after: Tensor | None = None) -> Tensor:
    """Runs a blocking collective in a graph. `after` is the previous one's result, which fixes their order."""
    group = SendReceiveGroup(name, size)
    if kind == "gather":
        return group.start_all_gather(x)().flatten(0, 1)
    if reduction != "sum":
        total = collectives.wait_tensor(collectives.all_reduce(x.contiguous(), reduction, name))
        return total.chunk(size)[process_group(name).rank()].clone() if kind == "scatter" else total
    if kind == "scatter":
        return group.start_reduce_scatter(x.unflatten(0, (size, -1)))()
    is_kept = group.all_reduce_wire(x.numel()).op == SWAP
    return group.start_all_reduce(x if is_kept else x.new_empty(x.shape).copy_(x))()


def _result_like(x: Tensor, kind: str, reduction: str, size: int, *_: Any, **after: Any) -> Tensor:
    if kind == "sum":
        return x.new_empty(x.shape)
    return x.new_empty(len(x) * size if kind == "gather" else len(x) // size, *x.shape[1:])


def _work(node: fx.Node) -> Work:
    arguments: Any = node.args
    x, (kind, reduction, size) = value(arguments[0]), arguments[1:4]
    group, numel = SendReceiveGroup("", size), x.numel()
    if kind == "gather":
        wire = group.all_gather_wire(numel)
    elif reduction != "sum":
        wire = Wire("all_reduce", numel, numel)
    else:
        wire = group.reduce_scatter_wire(numel // size) if kind == "scatter" else group.all_reduce_wire(numel)
    return Work(wires=[(wire, x.itemsize)])


by_send_receive = operator(_by_send_receive, _result_like, work=_work, is_product=False)
BLOCKING_COLLECTIVES.add(by_send_receive)

BY_SEND_RECEIVE: dict[Any, Callable[..., Any]] = {
    collectives.all_gather_into_tensor.default: lambda x, size, name: by_send_receive(x, "gather", "", size, name),
    collectives.reduce_scatter_tensor.default: lambda x, op, size, name: by_send_receive(x, "scatter", op, size, name),
    collectives.all_reduce.default: lambda x, op, name: by_send_receive(x, "sum", op, process_group(name).size(), name),
}
"""The decompositions that turn a traced graph's collectives into sends and receives."""
