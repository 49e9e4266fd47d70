"""Rule tables: which mesh axis each logical axis is stored on, and which it is computed on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import gcd

from ftrain.core import tree
from ftrain.core.box import leaves_a_rank_empty
from ftrain.core.errors import UserError, unknown
from ftrain.core.param import Param
from ftrain.plan.mesh import Layout, Mesh, nesting, without

STORAGE = {"embed": "fsdp", "heads": "tp", "kv_heads": "tp", "mlp": "tp", "vocab": "tp"}
SPLITTING = ("dp", "fsdp", "cp", "tp", "")
GATHERED = ("dp", "fsdp", "efsdp", "cp")
"""The mesh axes that split the batch. A weight stored on one of them is all-gathered for compute."""

EVEN_ONLY = ("kv_heads",)
"""The logical axes that are replicated where tp does not divide them, as each entry serves a group of heads."""


@dataclass(frozen=True)
class Sharding:
    """A user's changes to the default sharding rules. None of them changes a result.

    By default, `embed` is stored on fsdp, and `heads`, `kv_heads`, `mlp` and `vocab` on tp.

    Args:
        zero1: Whether to split the optimizer's state and work over dp as well.
        sequence_parallel: Whether tp splits the activations between products along their positions.
        rules: The mesh axis for a logical axis, or "" for none, such as `{"vocab": "fsdp"}`.
        tensors: For the paths that match a glob, a mesh axis or "" for each dimension: `{"embed*": ["fsdp", ""]}`.
        reshard: Whether gathered weights are freed after each use, and gradients reduce-scattered after each
            microbatch. By default they are if a rank's gathered weights pass 4 GiB (1 GiB on a CPU), except under pp.
    """

    zero1: bool = False
    sequence_parallel: bool = True
    rules: Mapping[str, str] = field(default_factory=dict)
    tensors: Mapping[str, Sequence[str]] = field(default_factory=dict)
    reshard: bool | None = None

    @property
    def storage_rules(self) -> dict[str, str]:
        """The mesh axis for each logical axis, the user's rules first. If two want one mesh axis, the first wins."""
        return {**self.rules, **{axis: on for axis, on in STORAGE.items() if axis not in self.rules}}

    @property
    def tp_axes(self) -> list[str]:
        """The logical axes of an activation that tp splits, in order of preference."""
        stored = [axis for axis, on in self.storage_rules.items() if on == "tp"]
        return [*stored, "seq"] if self.sequence_parallel else stored

    def check(self, params: Mapping[str, Param]) -> None:
        """Raises if a rule names an unknown logical or mesh axis, or if a glob matches no parameter."""
        declared = {axis for param in params.values() for axis in param.axes}
        for axis in self.rules.keys() - declared:
            raise unknown("logical axis in sharding.rules", axis, declared)
        for axis in [*self.rules.values(), *(axis for axes in self.tensors.values() for axis in axes)]:
            if axis not in SPLITTING:
                raise unknown("mesh axis for a tensor", axis, filter(None, SPLITTING))
        require_matches("sharding.tensors", self.tensors, params)

    def storage(self, path: str, param: Param, mesh: Mesh) -> Layout:
        """Returns the layout in which a parameter is stored. Raises if that would leave a tp rank none of it."""
        if param.holds_experts and mesh.ep > 1:
            own = Param(**param.sizes(range(len(param.axes))) | {"expert": param.shape[0] // mesh.ep})
            first, *rest = (
                tuple("efsdp" if axis == "fsdp" else axis for axis in on)
                for on in self.storage(path, own, replace(mesh, fsdp=mesh.efsdp, ep=1))
            )
            return ("ep", *first), *rest
        explicit = next((axes for glob, axes in self.tensors.items() if tree.matches(path, [glob])), None)
        if explicit is None:
            layout = self._by_rules(param, mesh)
        elif len(explicit) != len(param.axes) or any(explicit.count(on) > 1 for on in explicit if on):
            raise UserError(
                f"sharding.tensors gives {list(explicit)} for {path}, whose axes are {list(param.axes)}. "
                'Give one mesh axis, or "", for each, and no mesh axis twice.'
            )
        else:
            layout = tuple((on,) if on and mesh[on] > 1 else () for on in explicit)
        for axis, length, on in zip(param.axes, param.shape, layout, strict=True):
            if "tp" in on and leaves_a_rank_empty(length, mesh.tp):
                working = [n for n in range(1, min(length, 64) + 1) if not leaves_a_rank_empty(length, n)]
                raise UserError(
                    f"tp = {mesh.tp} would leave a rank none of {path}'s {length} {axis}. "
                    f"Sizes of tp that work for it: {', '.join(map(str, working))}."
                )
        return layout

    def optimizer(self, param: Param, storage: Layout, mesh: Mesh) -> Layout:
        """Returns the layout into which a tensor's gradient is reduced, and in which its moments are kept."""
        if not self.zero1 or mesh.dp == 1 or any("dp" in on for on in storage):
            return storage
        return _split_longest(param, storage, "dp", [dim for dim, on in enumerate(storage) if "tp" not in on])

    def _by_rules(self, param: Param, mesh: Mesh) -> Layout:
        sizes = dict(zip(param.axes, param.shape, strict=True))
        chosen: dict[str, str] = {}
        for axis, on in self.storage_rules.items():
            if axis in sizes and on and mesh[on] > 1 and not (axis in EVEN_ONLY and sizes[axis] % mesh[on]):
                chosen.setdefault(on, axis)
        layout = tuple(tuple(on for on in chosen if chosen[on] == axis) for axis in param.axes)
        if mesh.fsdp == 1 or "fsdp" in chosen:
            return layout
        return _split_longest(param, layout, "fsdp", [dim for dim, on in enumerate(layout) if not on])


def compute_layout(storage: Layout) -> Layout:
    """Returns a stored weight's layout during compute, where it is all-gathered over every axis but tp, ep and pp."""
    return without(storage, *GATHERED)


def expert_parallel_sizes(params: Iterable[Param], fsdp: int) -> list[int]:
    """Returns the values of ep that divide both fsdp and the experts of each of these tensors."""
    most = gcd(fsdp, *(param.shape[0] for param in params if param.holds_experts))
    return [size for size in range(1, most + 1) if most % size == 0]


def require_matches(setting: str, globs: Iterable[str], paths: Iterable[str]) -> None:
    """Raises if one of `globs` matches none of `paths`. `setting` names them in the message."""
    for glob in globs:
        if not any(tree.matches(path, [glob]) for path in paths):
            raise UserError(f"{setting}: {glob!r} matches no parameter. `ftrain inspect-sharding` lists their paths.")


def _split_longest(param: Param, layout: Layout, axis: str, dims: Sequence[int]) -> Layout:
    longest = max(dims, key=lambda dim: param.shape[dim], default=None)
    return tuple(
        tuple(sorted((*on, axis), key=nesting(layout).index)) if dim == longest else on for dim, on in enumerate(layout)
    )
