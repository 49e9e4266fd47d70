"""Fills sharded tensors from any source of boxes. torch's distributed checkpoint works out the overlaps."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.tensor import DTensor

from ftrain.core.box import Box

Read = Callable[[Box, Tensor], None]
"""Copies a box, counted from the corner of its part, into a tensor."""


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    parts: Sequence[tuple[Box, Read]]

    @staticmethod
    def of(shape: Sequence[int], fetch: Callable[[], Tensor]) -> "Stored":
        """`fetch` gives the whole tensor, memory-mapped where it can, and is called at each read."""

        def read(box: Box, out: Tensor) -> None:
            out.copy_(fetch()[box.slices])

        return Stored(tuple(shape), [(Box.whole(shape), read)])

    def whole(self, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = torch.empty(self.shape, dtype=dtype)
        for box, read in self.parts:
            read(Box.whole(box.sizes), tensor[box.slices])
        return tensor


def is_distributed(tensors: Mapping[str, Tensor]) -> bool:
    return any(isinstance(x, DTensor) for x in tensors.values())


def run_dcp(operation: Callable[..., Any], tensors: Mapping[str, Tensor], **storage: Any) -> None:
    """An error on any rank is raised, as itself, on all."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            operation(dict(tensors), no_dist=not is_distributed(tensors), **storage)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def fill(targets: Mapping[str, Tensor], source: Mapping[str, Stored], threads: int = 1) -> None:
    """Each rank reads its own part of each of `targets`, and nothing else."""
    run_dcp(dcp.load, targets, storage_reader=_Reader(source, threads))


class _Reader(dcp.StorageReader):
    def __init__(self, source: Mapping[str, Stored], threads: int) -> None:
        self.source, self.threads = source, threads

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def describe(stored: Stored) -> TensorStorageMetadata:
            chunks = [ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box, _ in stored.parts]
            return TensorStorageMetadata(TensorProperties(), torch.Size(stored.shape), chunks)

        return dcp.Metadata({path: describe(stored) for path, stored in self.source.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future:
        def read(run: Sequence[tuple[dcp.ReadItem, Tensor]]) -> None:
            for item, out in run:
                _, read_part = self.source[item.storage_index.fqn].parts[item.storage_index.index or 0]
                read_part(Box(tuple(item.storage_offsets), tuple(item.lengths)), out)

        items = [(item, planner.resolve_tensor(item).detach()) for item in plan.items if item.lengths.numel()]
        # Each thread takes neighbouring tensors, which lie side by side in a file and so are read ahead.
        size = len(items) // self.threads + 1
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(read, (items[start : start + size] for start in range(0, len(items), size))))
        return done(None)

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None: ...

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


def done(result: Any) -> torch.futures.Future:
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(result)
    return future
