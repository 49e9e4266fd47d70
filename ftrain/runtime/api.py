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


def mesh(*, dp: int = 1, fsdp: int = 1, tp: int = 1, cp: int = 1, pp: int = 1, ep: int = 1) -> Mesh:
    """Describes how the ranks are arranged. One axis may be -1, and takes the rest of those that were started.

    Args:
        dp: Replicas, each with its own rows.
        fsdp: Ranks that split both the rows and the stored weights.
        tp: Ranks that split each layer's heads, feed-forward units and vocabulary.
        cp: Ranks that split the positions of each row.
        pp: Ranks that split the chain of pieces.
        ep: How many of the fsdp ranks share the experts out. It adds no ranks.

    Returns:
        A Mesh, which is plain data.
    """
    return Mesh(dp=dp, fsdp=fsdp, tp=tp, cp=cp, pp=pp, ep=ep).over(started_ranks() or 1)


def compile(
    model: Model,
    optimizer: Transform | None = None,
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
    norms: bool = False,
) -> tuple[Callable[..., State], Step]:
    """Plans a model on a mesh, and returns the two functions of a training run. No layout argument changes a result.

    Args:
        model: What to train.
        optimizer: A Transform from `ft.optim`. Without one, the step can only evaluate, give outputs and sample.
        mesh: From `ft.mesh`. By default there is one process.
        sharding: Changes to the default rules.
        pipeline: The schedule under pp.
        microbatch: The most rows that a rank takes at once.
        precision: "fp32", "bf16", "bf16-pure", "fp16" or "fp8". "auto" is bf16 on a GPU, and fp32 on a CPU.
        remat: What the backward pass recomputes: "none", "selective" or "full".
        compile: Whether to use torch.compile, or the name of one of its backends.
        cuda_graphs: Whether to replay steps as CUDA graphs. "auto" does where the host would be the limit.
        device: "cpu", or "auto" for the accelerator if there is one.
        donate: Whether a step reuses the old state's memory, which is faster. That state can then not be read.
        timeout: The seconds for which a rank waits for another, or for a CUDA graph, which then ends the process.
        norms: Whether the metrics have the norms of each piece's gradient, weights and update.

    Returns:
        `init(seed=0) -> state` and `step(state, batch) -> state`. `Step` describes both.

    Example:
        >>> init, step = ft.compile(ft.models.mlp(inputs=3), ft.optim.adamw(1e-2), compile=False)
        >>> state = step(init(seed=0), {"x": torch.ones(4, 3), "y": torch.ones(4, 1)})
        >>> state.step, state.metrics["loss"].shape
        (1, torch.Size([]))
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
        norms=norms,
    )
    step = Step(plan, optimizer, join(plan.mesh, backend, timeout), choose_compiler(compile, plan), donate, cuda_graphs)
    return step.init, step
