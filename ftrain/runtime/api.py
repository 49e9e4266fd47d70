"""`ft.mesh` and `ft.compile`."""

from collections.abc import Callable

from ftrain.backends import Backend, find_backend
from ftrain.core.model import Model
from ftrain.core.state import State
from ftrain.optim import Transform
from ftrain.plan.mesh import Mesh
from ftrain.plan.plan import make_plan
from ftrain.plan.schedule import Pipeline
from ftrain.plan.sharding import Sharding
from ftrain.runtime.graph_cache import Compiler, choose_compiler
from ftrain.runtime.hosts import TIMEOUT_SECONDS
from ftrain.runtime.step import Step
from ftrain.runtime.world import join, started_ranks


def mesh(*, dp: int = 1, fsdp: int = 1, tp: int = 1, cp: int = 1, pp: int = 1) -> Mesh:
    """The shape of the ranks. One axis may be -1, and takes the rest of those that were started."""
    return Mesh(dp=dp, fsdp=fsdp, tp=tp, cp=cp, pp=pp).over(started_ranks() or 1)


def compile(
    model: Model,
    optimizer: Transform,
    *,
    mesh: Mesh | None = None,
    sharding: Sharding | None = None,
    pipeline: Pipeline | None = None,
    microbatch: int | None = None,
    precision: str = "auto",
    remat: str = "none",
    compile: bool | Compiler = True,
    cuda_graphs: bool | str = "auto",
    device: str | Backend = "auto",
    donate: bool = False,
    timeout: float = TIMEOUT_SECONDS,
) -> tuple[Callable[..., State], Step]:
    """Returns `init(seed=0) -> state` and `step(state, batch) -> state`.

    The arguments mean what the spec's keys of the same names mean. With `donate`, a step reuses the old
    state's memory, and that state can no longer be read.
    """
    backend = find_backend(device)
    plan = make_plan(
        model,
        mesh,
        sharding=sharding,
        pipeline=pipeline,
        microbatch=microbatch,
        precision=precision,
        remat=remat,
        backend=backend,
    )
    step = Step(
        plan, optimizer, join(plan.mesh, backend, timeout), choose_compiler(compile, backend), donate, cuda_graphs
    )
    return step.init, step
