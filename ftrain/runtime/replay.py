"""Runs a step by replaying a CUDA graph of it, which costs the host one call.

A graph is bound to memory. It reads and writes the state where that was, takes its inputs from fixed buffers, and
leaves its results in fixed places, from which they are copied. It is also bound to the tables' counts.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ftrain.backends.capture import CapturedGraph, Capturer
from ftrain.compiler.graph import without_collection
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.torch_internals import clone_each, is_profiling
from ftrain.runtime.executable import Executable
from ftrain.runtime.forward_backward import Feed, Inputs, Sums
from ftrain.runtime.watchdog import Launch, Watchdog, watchdog_for
from ftrain.runtime.world import World, started_the_group

# The first run compiles, and the second is the first to run the same code as all later ones.
_WARM_UP = 2
# Each graph takes device memory, so past this many, steps run without one.
_MOST_GRAPHS = 64

Counts = tuple[int, ...]


@dataclass
class _Track:
    """The graphs of one executable on one state, with their input buffers and what their warm-up runs have shown."""

    addresses: list[int] = field(default_factory=list)
    buffers: Inputs | None = None
    runs: Counter[Counts] = field(default_factory=Counter)
    scratch_bytes: dict[Counts, int] = field(default_factory=dict)
    graphs: dict[Counts, tuple[CapturedGraph, Sums]] = field(default_factory=dict)


class Replayer:
    """The runner that captures a step once it has warmed up, and replays it from then on.

    Captured collectives work only if every rank replays the same graph, so the ranks agree on each choice.
    """

    def __init__(self, world: World, setting: bool | str, by_default: bool) -> None:
        """`setting` is the user's `cuda_graphs`. Where that is "auto", work is captured only `by_default`."""
        if setting not in (True, False, "auto"):
            raise UserError(f'cuda_graphs is {setting!r}. Give true, false or "auto".')
        # Whoever starts a process group also ends it, and that hangs while a graph holds it.
        is_ours = world.mesh.size == 1 or started_the_group()
        wanted = by_default and is_ours if setting == "auto" else setting
        self.world = world
        self.is_on = bool(wanted and world.backend.replay_flops and world.backend.capturer())
        """Whether any work may be captured. A failed capture turns it off."""
        self._is_forced = setting is True
        self._tracks: WeakKeyDictionary[Executable, _Track | None] = WeakKeyDictionary()

    @property
    def is_in_use(self) -> bool:
        """Whether any executable has been found to suit replay."""
        return any(self._tracks.values())

    def suits(self, executable: Executable, copied: Callable[[], int] = lambda: 0) -> bool:
        """Returns whether to replay `executable`. `copied()` gives the bytes of state that replaying would copy."""
        if self.is_on and executable not in self._tracks:
            backend = self.world.backend
            pays = executable.flops_per_launch < backend.replay_flops and 4 * copied() < backend.free_memory()
            is_unfit = executable.waits_for_device or not (pays or self._is_forced)
            self._tracks[executable] = None if self._agreed(is_unfit)[0] else _Track()
        return self.is_on and self._tracks[executable] is not None

    def __call__(self, feed: Feed, state: Sequence[Tensor], work: Callable[[Feed], Sums], label: str) -> Sums:
        """Returns `work(feed)`, from a graph if it can.

        `work` may touch no lasting tensors that can move, other than `state`. `label` names it if it stalls.
        """
        track = self._tracks[feed.executable]
        assert track is not None
        addresses = [x.data_ptr() for x in state]
        # A profile should show the pieces, which a graph no longer knows.
        is_unusual: int = feed.fallback is not None or is_profiling()
        is_unusual, has_moved, *most = self._agreed(is_unusual, addresses != track.addresses, *feed.counts.max(0))
        if has_moved:
            track = self._tracks[feed.executable] = _Track(addresses, track.buffers)
        if is_unusual:
            return work(feed)

        counts = tuple(most)
        run = partial(work, self._fixed(track, feed, most))
        if counts not in track.graphs:
            track.runs[counts] += 1
            if track.runs[counts] == _WARM_UP:
                return _copied(self._measure(track, counts, run))
            if track.runs[counts] != _WARM_UP + 1 or not self._capture(track, counts, run):
                return _copied(run())
        graph, results = track.graphs[counts]
        graph.replay()
        self._watchdog.expect(Launch(label, self.world.rank, self.world.timeout.total_seconds()))
        return _copied(results)

    @cached_property
    def _capturer(self) -> Capturer:
        capturer = self.world.backend.capturer()
        assert capturer is not None
        return capturer

    @cached_property
    def _watchdog(self) -> Watchdog:
        return watchdog_for(self.world.backend, self.world.device)

    def _fixed(self, track: _Track, feed: Feed, counts: Sequence[int]) -> Feed:
        """Copies the inputs of `feed` into the track's fixed buffers, and returns a feed that reads those."""
        world = self.world
        if track.buffers is None:
            track.buffers = tree.map(lambda x: torch.empty(x.shape, dtype=x.dtype, device=world.device), feed.inputs)
        for buffer, x in zip(tree.leaves(track.buffers), tree.leaves(feed.inputs), strict=True):
            buffer.copy_(world.backend.pinned(x), non_blocking=True)
        return replace(
            feed, inputs=track.buffers, counts=np.broadcast_to(np.array(counts, np.int64), feed.counts.shape)
        )

    def _measure(self, track: _Track, counts: Counts, run: Callable[[], Sums]) -> Sums:
        """Does the last warm-up run, and notes how much memory it took."""
        results: Sums = {}
        track.scratch_bytes[counts] = self._capturer.measure(lambda: results.update(run()))
        return results

    def _capture(self, track: _Track, counts: Counts, run: Callable[[], Sums]) -> bool:
        """Captures `run` if every rank can, and returns whether they did."""
        made = sum(len(other.graphs) for other in self._tracks.values() if other)
        has_room = counts in track.scratch_bytes and self._capturer.has_room(track.scratch_bytes[counts])
        if self._agreed(made >= _MOST_GRAPHS or not has_room)[0]:
            return False
        results: Sums = {}
        watchdog = self._watchdog

        def run_and_report() -> None:
            results.update(run())
            watchdog.mark_end()

        try:
            # Garbage collection might free an older graph, which the device does not allow meanwhile.
            with without_collection():
                track.graphs[counts] = self._capturer.capture(run_and_report), results
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            logging.getLogger("ftrain").warning(
                f"The step could not be captured as a CUDA graph: {cause}. It goes on without, which may be slower."
            )
        if self._agreed(counts not in track.graphs)[0]:
            self.is_on = False
            self._tracks.clear()
            track.graphs.clear()
        return self.is_on

    def _agreed(self, *notes: int) -> list[int]:
        """Returns the maximum of each of `notes` over all ranks. Only the hosts take part, so no device waits."""
        return self.world.hosts.largest(*map(int, notes))


def _copied(results: Sums) -> Sums:
    return dict(zip(results, clone_each(list(results.values())), strict=True))
