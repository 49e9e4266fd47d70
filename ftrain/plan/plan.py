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
from ftrain.core.box import leaves_a_rank_empty
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import Model
from ftrain.core.outputs import named_like, outputs_of
from ftrain.core.param import Param
from ftrain.core.precision import Precision, precision_named
from ftrain.core.tree import Tree
from ftrain.plan import stages
from ftrain.plan.mesh import Layout, Mesh, split_dim
from ftrain.plan.schedule import Pipeline, Schedule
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
    def is_tied(self) -> bool:
        """Whether several stages hold the whole tensor, and so have to add up their gradients."""
        return len(self.owners) > 1 and split_dim(self.storage, "pp") is None

    @property
    def is_copied(self) -> bool:
        """Whether compute needs a copy of the tensor, all-gathered or cast."""
        return self.storage != self.compute or self.dtype != self.compute_dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.param.shape

    @cached_property
    def compute(self) -> Layout:
        """The layout during the forward and backward passes, in which fsdp, dp and cp do not split the tensor."""
        return compute_layout(self.storage)


@dataclass(frozen=True)
class Plan:
    """The layout of a model on a mesh: each tensor's shards, the pipeline stages and the buckets."""

    model: Model
    mesh: Mesh
    tensors: Mapping[str, TensorPlan]
    stages: tuple[range, ...]
    """The pieces of each stage."""
    buckets: tuple[tuple[str, ...], ...]
    """The paths in each bucket: tensors that are all-gathered together, and whose gradients are reduced together."""
    reshard: bool
    """Whether gathered weights are freed after each use, and gradients reduce-scattered after each microbatch."""
    sharding: Sharding
    schedule: Schedule
    microbatch: int | None
    precision: Precision
    remat: str
    backend: Backend
    norms: bool = False
    """Whether a step reports the norms of each piece's gradient, weights and update."""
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

    def is_shared(self, piece: int) -> bool:
        """Returns whether all pp ranks run a piece together."""
        return self.schedule.shares_head and piece == len(self.reads) - 1

    def drops_results(self, piece: int, pp_index: int) -> bool:
        """Returns whether a rank only helps with a shared piece, whose results another rank keeps."""
        return self.is_shared(piece) and pp_index != self.schedule.stage_ranks[-1]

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
    norms: bool = False,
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
    readers = defaultdict(list)
    for piece, read in enumerate(reads):
        for path in read:
            readers[path].append(piece)
    for path in params.keys() - readers.keys():
        raise UserError(f"No piece reads the parameter {path}. Add it to a piece's `reads`, or remove it.")

    schedule = pipeline.on(mesh.pp)
    if len(schedule.stage_ranks) > len(costs):
        raise UserError(
            f"pp = {mesh.pp} under {schedule.name} needs {len(schedule.stage_ranks)} stages, but the model is a chain "
            f"of {len(costs)} pieces. Keep pp x chunks, or for zero-bubble twice pp, at {len(costs)} or below."
        )
    layouts = {path: sharding.storage(path, param, mesh) for path, param in params.items() if not param.update}
    if shared := _head_to_share(model, mesh, costs, layouts) if len(costs) > len(schedule.stage_ranks) else {}:
        cuts = (*stages.cut(costs[:-1], len(schedule.stage_ranks)), range(len(costs) - 1, len(costs)))
        schedule, layouts = schedule.sharing_head(), layouts | shared
    else:
        cuts = stages.cut(costs, len(schedule.stage_ranks))
    stage_of = [stage for stage, pieces in enumerate(cuts) for _ in pieces]

    tensors = {}
    for path, param in params.items():
        owners = tuple(sorted({rank for piece in readers[path] for rank in schedule.ranks_of(stage_of[piece])}))
        changes, places = tree.matches(path, model.trainable), (tuple(readers[path]), owners)
        if param.update:
            whole = ((),) * len(param.shape)
            tensors[path] = TensorPlan(param, whole, whole, *places, False, changes, torch.float32, torch.float32)
        else:
            storage, dtype = layouts[path], numbers.storage if changes else numbers.compute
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
        buckets=_buckets(tensors, stage_of, gathered_bytes, backend.bucket_bytes),
        reshard=too_large if sharding.reshard is None else sharding.reshard,
        sharding=sharding,
        schedule=schedule,
        microbatch=microbatch,
        precision=numbers,
        remat=remat,
        backend=backend,
        norms=norms,
    )


def _head_to_share(model: Model, mesh: Mesh, costs: list[float], layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    """Returns layouts that split the head's vocabulary over pp, if it has more than a rank's share of the work.

    The ranks then compute it as tp's would, so tp must not. Nor may another piece read it, as a tied embedding does.
    """
    if mesh.tp > 1 or costs[-1] * mesh.pp <= sum(costs):
        return {}
    heads = {path: model.declared[path] for path in model.reads[-1] if model.declared[path].axes[:1] == ("vocab",)}
    is_own = heads.keys().isdisjoint(path for read in model.reads[:-1] for path in read)
    if not is_own or any(p.update or leaves_a_rank_empty(p.shape[0], mesh.pp) for p in heads.values()):
        return {}
    return {path: (("pp", *layouts[path][0]), *layouts[path][1:]) for path in heads}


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
