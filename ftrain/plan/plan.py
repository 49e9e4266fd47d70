"""The Plan: where every tensor lives and every piece runs. It needs no ranks and allocates nothing."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from math import prod

import torch

from ftrain.backends import Backend, backend_for
from ftrain.core import tree
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import Model
from ftrain.core.param import Param
from ftrain.core.precision import Precision, precision_named
from ftrain.plan import stages
from ftrain.plan.mesh import Layout, Mesh
from ftrain.plan.schedule import Pipeline
from ftrain.plan.sharding import Sharding, compute_layout, require_matches

REMATS = ("none", "selective", "full")


@dataclass(frozen=True)
class TensorPlan:
    param: Param
    storage: Layout
    optimizer: Layout
    readers: tuple[int, ...]
    """The pieces that read it."""
    owners: tuple[int, ...]
    """The pp coordinates that hold it."""
    trainable: bool
    dtype: torch.dtype
    """As it is stored. Nothing is added to a frozen weight, so it needs no more digits than its products take."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.param.shape

    @cached_property
    def compute(self) -> Layout:
        return compute_layout(self.storage)


@dataclass(frozen=True)
class Plan:
    model: Model
    mesh: Mesh
    tensors: Mapping[str, TensorPlan]
    reads: tuple[tuple[str, ...], ...]
    """For each piece, the paths of its tensors."""
    stages: tuple[range, ...]
    """The pieces of each stage; stage s runs at pp coordinate s % pp."""
    buckets: tuple[tuple[str, ...], ...]
    """Tensors that are gathered together, and whose gradients are summed together."""
    reshard: bool
    """Whether gathered weights are dropped after each use, and gradients scattered after each microbatch."""
    sharding: Sharding
    schedule: str
    microbatch: int | None
    precision: Precision
    remat: str
    backend: Backend

    @property
    def device(self) -> str:
        return self.backend.device

    def traced_on_host(self) -> "Plan":
        """The same graphs, but on CPU tensors, which can be traced without the device."""
        return replace(self, backend=replace(self.backend, device="cpu"))

    def is_copied(self, tensor: TensorPlan) -> bool:
        """Whether compute needs a copy of it, gathered or cast."""
        return tensor.storage != tensor.compute or tensor.dtype != self.precision.compute

    def keeps_copy(self, tensor: TensorPlan) -> bool:
        """Whether the update writes that copy, for the next step. It can where the copy is a mere cast."""
        is_cast = self.is_copied(tensor) and tensor.optimizer == tensor.compute
        return self.backend.fuses and is_cast and not self.reshard

    def split(self, rows: int) -> tuple[int, int]:
        """How each rank takes its share of a batch of `rows`: (microbatches, rows in each)."""
        share, rest = divmod(rows, self.mesh.data_ranks)
        if rest or not share:
            ranks = self.mesh.data_ranks
            raise UserError(
                f"A batch of {rows} rows does not divide among the {ranks} data ranks of {self.mesh}. "
                f"Use a multiple of {ranks}, such as {(share + 1) * ranks}."
            )
        most = self.microbatch or (share if self.mesh.pp == 1 else max(1, share // (4 * self.mesh.pp)))
        size = next(size for size in range(min(most, share), 0, -1) if share % size == 0)
        return share // size, size

    def piece_name(self, piece: int) -> str:
        """The path under which its parameters are, such as "blocks.3"; or else its function's name."""
        paths = [path.split(".") for path in self.reads[piece] if not path.startswith("lora.")]
        shared = ".".join(
            names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
        )
        return shared or self.model.pieces[piece].name

    def spans(self, length: int, index: int) -> list[range]:
        """The positions of a row that the rank at cp coordinate `index` holds.

        An early part is paired with a late one, so that causal attention costs every rank the same.
        """
        parts = 2 * self.mesh.cp
        if self.mesh.cp == 1:
            return [range(length)]
        if length % parts:
            raise UserError(
                f"cp = {self.mesh.cp} cuts the seq axis of the batch into {parts} parts, and its {length} "
                f"tokens do not divide. Use a multiple of {parts}, such as {length + -length % parts}."
            )
        size = length // parts
        return [range(part * size, (part + 1) * size) for part in (index, parts - 1 - index)]


def make_plan(
    model: Model,
    mesh: Mesh | None = None,
    *,
    sharding: Sharding | None = None,
    pipeline: Pipeline | None = None,
    microbatch: int | None = None,
    precision: str = "auto",
    remat: str = "none",
    backend: Backend | None = None,
) -> Plan:
    mesh, sharding, pipeline = mesh or Mesh(), sharding or Sharding(), pipeline or Pipeline()
    backend = backend or backend_for("cpu")
    numbers = precision_named(precision, backend.precision)
    if remat not in REMATS:
        raise unknown("remat", remat, REMATS)
    if microbatch is not None and microbatch < 1:
        raise UserError(f"microbatch must be at least 1, not {microbatch}.")
    params: dict[str, Param] = tree.flatten(model.params)
    for path, param in params.items():
        if not isinstance(param, Param):
            raise UserError(f"The model's {path} is a {type(param).__name__}. Declare it as a Param.")
    sharding.check(params)
    require_matches("trainable", model.trainable or [""], params)

    paths = tree.map_with_path(lambda path, _: path, model.params)
    reads = tuple(tuple(dict.fromkeys(tree.leaves(piece.select(paths)))) for piece in model.pieces)
    costs = [
        sum(params[path].numel for path in read) if piece.cost is None else piece.cost
        for piece, read in zip(model.pieces, reads, strict=True)
    ]
    cuts = _cut(costs, mesh, pipeline)
    stage_of = [stage for stage, pieces in enumerate(cuts) for _ in pieces]
    readers = defaultdict(list)
    for piece, read in enumerate(reads):
        for path in read:
            readers[path].append(piece)
    for path in params.keys() - readers.keys():
        raise UserError(f"No piece reads the parameter {path}. Add it to a piece's `reads`, or remove it.")

    tensors = {}
    for path, param in params.items():
        storage = sharding.storage(path, param, mesh)
        owners = tuple(sorted({stage_of[piece] % mesh.pp for piece in readers[path]}))
        optimizer, trainable = sharding.optimizer(param, storage, mesh), tree.matches(path, model.trainable)
        dtype = numbers.storage if trainable else numbers.compute
        tensors[path] = TensorPlan(param, storage, optimizer, tuple(readers[path]), owners, trainable, dtype)

    corner = mesh.coordinates(0)
    gathered_bytes = {
        path: prod(mesh.box(t.shape, t.compute, corner).sizes) * numbers.compute.itemsize for path, t in tensors.items()
    }
    # A pipeline's microbatches take turns at each stage, so resharding would gather for each of them.
    too_large = sum(gathered_bytes.values()) > backend.resident_bytes and mesh.pp == 1
    return Plan(
        model=model,
        mesh=mesh,
        tensors=tensors,
        reads=reads,
        stages=cuts,
        buckets=_buckets(tensors, stage_of, gathered_bytes, backend.bucket_bytes),
        reshard=too_large if sharding.reshard is None else sharding.reshard,
        sharding=sharding,
        schedule=pipeline.schedule,
        microbatch=microbatch,
        precision=numbers,
        remat=remat,
        backend=backend,
    )


def _cut(costs: list[float], mesh: Mesh, pipeline: Pipeline) -> tuple[range, ...]:
    chunks = pipeline.chunks if mesh.pp > 1 and pipeline.schedule == "interleaved" else 1
    if mesh.pp * chunks > len(costs):
        raise UserError(
            f"pp = {mesh.pp} with chunks = {chunks} needs {mesh.pp * chunks} stages, but the model is a chain "
            f"of {len(costs)} pieces. Keep pp x chunks at {len(costs)} or below."
        )
    return stages.cut(costs, mesh.pp * chunks)


def _buckets(
    tensors: Mapping[str, TensorPlan], stage_of: list[int], sizes: Mapping[str, int], least: int
) -> tuple[tuple[str, ...], ...]:
    by_readers = defaultdict(list)
    for path, tensor in tensors.items():
        by_readers[tensor.readers].append(path)
    buckets: list[list[str]] = []
    filling: dict[tuple[int, ...], list[str]] = {}
    for readers, paths in sorted(by_readers.items()):
        kind = tuple(stage_of[piece] for piece in readers)
        if kind not in filling or sum(sizes[path] for path in filling[kind]) >= least:
            filling[kind] = []
            buckets.append(filling[kind])
        filling[kind] += paths
    return tuple(map(tuple, buckets))
