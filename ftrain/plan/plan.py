"""The Plan: where every tensor lives and every piece runs. It needs no ranks and allocates nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from ftrain.backends import Backend, backend_for
from ftrain.core import tree
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import Model
from ftrain.core.outputs import named_like, outputs_of
from ftrain.core.param import Param
from ftrain.core.precision import Precision, precision_named
from ftrain.core.tree import Tree
from ftrain.plan import stages
from ftrain.plan.mesh import Layout, Mesh
from ftrain.plan.schedule import Pipeline
from ftrain.plan.sharding import STORAGE, Sharding, compute_layout, expert_parallel_sizes, require_matches

REMATS = ("none", "selective", "full")


@dataclass(frozen=True)
class TensorPlan:
    """The layouts, dtypes and pipeline stages of one parameter."""

    param: Param
    storage: Layout
    optimizer: Layout
    readers: tuple[int, ...]
    """The indices of the pieces that read the tensor."""
    owners: tuple[int, ...]
    """The pp coordinates of the ranks that hold the tensor."""
    trainable: bool
    """Whether the tensor has a gradient, which the optimizer gets."""
    is_tracked: bool
    """Whether the tensor changes by its own update rule, and not by the optimizer."""
    dtype: torch.dtype
    """The dtype in which the tensor is stored. For a frozen weight, that is the dtype of the products."""
    compute_dtype: torch.dtype

    @property
    def is_frozen(self) -> bool:
        return not (self.trainable or self.is_tracked)

    @property
    def is_copied(self) -> bool:
        """Whether compute needs a copy of the tensor, all-gathered or cast."""
        return self.storage != self.compute or self.dtype != self.compute_dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.param.shape

    @cached_property
    def compute(self) -> Layout:
        """The layout during the forward and backward passes, in which only tp and ep split the tensor."""
        return compute_layout(self.storage)


@dataclass(frozen=True)
class Plan:
    """The layout of a model on a mesh: each tensor's shards, the pipeline stages and the buckets."""

    model: Model
    mesh: Mesh
    tensors: Mapping[str, TensorPlan]
    stages: tuple[range, ...]
    """The pieces of each stage."""
    stage_ranks: tuple[int, ...]
    """The pp coordinate at which each stage runs."""
    buckets: tuple[tuple[str, ...], ...]
    """The paths in each bucket: tensors that are all-gathered together, and whose gradients are reduced together."""
    reshard: bool
    """Whether gathered weights are freed after each use, and gradients reduce-scattered after each microbatch."""
    sharding: Sharding
    schedule: str
    microbatch: int | None
    precision: Precision
    remat: str
    backend: Backend
    ends_in_loss: bool = True
    """Whether the last piece returns a loss. It does not in a chain that has been cut short to give outputs."""

    @property
    def reads(self) -> tuple[tuple[str, ...], ...]:
        """For each piece, the paths of its tensors."""
        return self.model.reads

    @cached_property
    def logical_axes(self) -> set[str]:
        """The names that `constrain` may use."""
        return {"batch", "seq", "_", *STORAGE, *(axis for each in self.tensors.values() for axis in each.param.axes)}

    def ending_in(self, finish: Callable[[Tree, Tree], Tree]) -> "Plan":
        """Returns the same layout for a chain that ends in `finish(outputs, batch)`, and not in its loss."""
        *body, last = self.model.pieces
        outputs = outputs_of(last.fn)

        def ending(p: Tree, x: Tree, batch: Tree, key: Tensor | None) -> Tree:
            return finish(outputs(p, x, batch, key).x, batch)

        model = replace(self.model, pieces=[*body, replace(last, fn=named_like(last.fn, ending))])
        return replace(self, model=model, ends_in_loss=False)

    def shard_shape(self, path: str, layout: Layout) -> tuple[int, ...]:
        """Returns the shape of the largest shard of a tensor in this layout."""
        return self.mesh.box(self.tensors[path].shape, layout, self.mesh.coordinates(0)).sizes

    def numel(self, paths: Iterable[str], layout: str) -> int:
        """Counts the elements on the fullest rank. `layout` is "storage", "compute" or "optimizer"."""
        return sum(prod(self.shard_shape(path, getattr(self.tensors[path], layout))) for path in paths)

    def stored_bytes(self, paths: Iterable[str]) -> int:
        """Returns the bytes that these tensors take in storage on the fullest rank."""
        return sum(self.numel([path], "storage") * self.tensors[path].dtype.itemsize for path in paths)

    @property
    def device(self) -> str:
        return self.backend.device

    def traced_on_host(self) -> "Plan":
        """Returns a plan that gives the same graphs on CPU tensors, so that it can be traced without the device."""
        return replace(self, backend=replace(self.backend, device="cpu"))

    def keeps_copy(self, tensor: TensorPlan) -> bool:
        """Returns whether the update writes a tensor's compute copy for the next step, as it can for a mere cast."""
        is_cast = tensor.is_copied and tensor.optimizer == tensor.compute
        return self.backend.fuses and is_cast and not self.reshard

    def split(self, rows: int) -> tuple[int, int]:
        """Returns the number of microbatches on each rank, and the rows in each, for a global batch of `rows`."""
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

    def spans(self, length: int, index: int) -> list[range]:
        """Returns the positions of a row that the rank at cp coordinate `index` holds.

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
    """Lays a model out on a mesh, and raises if that cannot work. `ft.compile` describes the arguments."""
    mesh, sharding, pipeline = mesh or Mesh(), sharding or Sharding(), pipeline or Pipeline()
    backend = backend or backend_for("cpu")
    numbers = precision_named(precision, backend.precision)
    if remat not in REMATS:
        raise unknown("remat", remat, REMATS)
    if microbatch is not None and microbatch < 1:
        raise UserError(f"microbatch must be at least 1, not {microbatch}.")
    params = model.declared
    for path, param in params.items():
        if not isinstance(param, Param):
            raise UserError(f"The model's {path} is a {type(param).__name__}. Declare it as a Param.")
    sharding.check(params)
    if mesh.ep not in (fitting := expert_parallel_sizes(params.values(), mesh.fsdp)):
        experts = {f" and the {param.shape[0]} experts" for param in params.values() if param.holds_experts}
        raise UserError(
            f"ep = {mesh.ep} must divide fsdp = {mesh.fsdp}, whose ranks it uses,{''.join(sorted(experts))}".rstrip(",")
            + f". Sizes of ep that work with this fsdp: {', '.join(map(str, fitting))}."
        )
    require_matches("trainable", model.trainable, params)

    reads = model.reads
    costs = [
        sum(params[path].numel for path in read) if piece.cost is None else piece.cost
        for piece, read in zip(model.pieces, reads, strict=True)
    ]
    cuts = _cut(costs, mesh, pipeline)
    stage_ranks = pipeline.stage_ranks(mesh.pp, len(cuts))
    stage_of = [stage for stage, pieces in enumerate(cuts) for _ in pieces]
    readers = defaultdict(list)
    for piece, read in enumerate(reads):
        for path in read:
            readers[path].append(piece)
    for path in params.keys() - readers.keys():
        raise UserError(f"No piece reads the parameter {path}. Add it to a piece's `reads`, or remove it.")

    tensors = {}
    for path, param in params.items():
        owners = tuple(sorted({stage_ranks[stage_of[piece]] for piece in readers[path]}))
        changes, places = tree.matches(path, model.trainable), (tuple(readers[path]), owners)
        if param.update:
            whole = ((),) * len(param.shape)
            tensors[path] = TensorPlan(param, whole, whole, *places, False, changes, torch.float32, torch.float32)
        else:
            storage, dtype = sharding.storage(path, param, mesh), numbers.storage if changes else numbers.compute
            optimizer = sharding.optimizer(param, storage, mesh)
            tensors[path] = TensorPlan(param, storage, optimizer, *places, changes, False, dtype, numbers.compute)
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
        stages=cuts,
        stage_ranks=stage_ranks,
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
