"""Runs a step from a recording of it, which costs the host one call.

A recording is bound to memory. It reads and writes the state where that lay, takes its inputs from fixed buffers,
and leaves its results in fixed places, from which they are copied. It is also bound to the tables' counts.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ftrain.backends.capture import CapturedGraph
from ftrain.compiler.graph import without_collection
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.torch_internals import clone_each, is_profiling
from ftrain.runtime.executable import Executable
from ftrain.runtime.forward_backward import Feed, Inputs, Sums
from ftrain.runtime.world import World, started_the_group

# The first run compiles, and the second is the first to run the same code as all later ones.
_WARM_UP = 2
# Each recording takes device memory, so past this many, steps run without one.
_MOST_RECORDINGS = 64

Counts = tuple[int, ...]


@dataclass
class _Track:
    """The recordings of one executable on one state, with their input buffers and the counts of warm-up runs."""

    addresses: list[int] = field(default_factory=list)
    buffers: Inputs | None = None
    runs: Counter[Counts] = field(default_factory=Counter)
    recordings: dict[Counts, tuple[CapturedGraph, Sums]] = field(default_factory=dict)


class Replayer:
    """The runner that records a step once it has warmed up, and replays it from then on.

    Recorded collectives work only if every rank replays the same recording, so the ranks agree on each choice.
    """

    def __init__(self, world: World, setting: bool | str, is_compiled: bool) -> None:
        if setting not in (True, False, "auto"):
            raise UserError(f'cuda_graphs is {setting!r}. Give true, false or "auto".')
        # Whoever starts a process group also ends it, and that hangs while a recording holds it.
        is_ours = world.mesh.size == 1 or started_the_group()
        wanted = is_compiled and is_ours if setting == "auto" else setting
        self.world, self._is_on, self._is_forced = world, bool(wanted and world.backend.replay_flops), setting is True
        self._tracks: WeakKeyDictionary[Executable, _Track | None] = WeakKeyDictionary()

    def suits(self, executable: Executable, copied: Callable[[], int] = lambda: 0) -> bool:
        """Returns whether to replay `executable`. `copied()` gives the bytes of state that replaying would copy."""
        if self._is_on and executable not in self._tracks:
            backend = self.world.backend
            pays = executable.flops_per_launch < backend.replay_flops and 4 * copied() < backend.free_memory()
            is_unfit = executable.waits_for_device or not (pays or self._is_forced)
            self._tracks[executable] = None if self._agreed(is_unfit)[0] else _Track()
        return self._is_on and self._tracks[executable] is not None

    def __call__(self, feed: Feed, state: Sequence[Tensor], work: Callable[[Feed], Sums]) -> Sums:
        """Returns `work(feed)`, from a recording if it can. `work` may touch no lasting tensors but `state`."""
        track, addresses = self._tracks[feed.executable], [x.data_ptr() for x in state]
        assert track is not None
        # A profile should show the pieces, which a recording no longer knows.
        is_unusual: int = feed.fallback is not None or is_profiling()
        is_unusual, has_moved, *most = self._agreed(is_unusual, addresses != track.addresses, *feed.counts.max(0))
        if has_moved:
            track = self._tracks[feed.executable] = _Track(addresses, track.buffers)
        if is_unusual:
            return work(feed)
        counts, fixed = tuple(most), self._fixed(track, feed, most)
        if counts not in track.recordings:
            track.runs[counts] += 1
            if track.runs[counts] != _WARM_UP + 1 or not self._record(track, counts, lambda: work(fixed)):
                return _copied(work(fixed))
        recording, results = track.recordings[counts]
        recording.replay()
        return _copied(results)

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

    def _record(self, track: _Track, counts: Counts, work: Callable[[], Sums]) -> bool:
        capturer = self.world.backend.capturer()
        assert capturer is not None
        made = sum(len(each.recordings) for each in self._tracks.values() if each)
        if self._agreed(made >= _MOST_RECORDINGS or not capturer.has_room())[0]:
            return False
        results: Sums = {}
        try:
            # Garbage collection might free an older recording, which the device does not allow meanwhile.
            with without_collection():
                recording = capturer.capture(lambda: results.update(work()))
            track.recordings[counts] = recording, results
        except Exception as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            logging.getLogger("ftrain").warning(
                f"The step could not be captured as a CUDA graph: {cause}. It goes on without, which may be slower."
            )
        if self._agreed(counts not in track.recordings)[0]:
            self._is_on = False
            self._tracks.clear()
            track.recordings.clear()
        return self._is_on

    def _agreed(self, *notes: int) -> list[int]:
        """Returns the maximum of each of `notes` over all ranks. Only the hosts take part, so no device waits."""
        return self.world.hosts.largest(*map(int, notes))


def _copied(results: Sums) -> Sums:
    return dict(zip(results, clone_each(list(results.values())), strict=True))
