"""Text from any model that is built on `nn.attention`, `nn.positions` and `nn.cross_entropy`."""

from collections.abc import Collection, Iterator, Sequence

from ftrain.core.state import State
from ftrain.generation.cached import CachedDecoder
from ftrain.generation.sampling import Sampling
from ftrain.generation.sharded import ShardedDecoder
from ftrain.runtime.step import Step

__all__ = ["CachedDecoder", "Sampling", "generate"]


def generate(
    step: Step,
    state: State,
    prompt: Sequence[int],
    max_tokens: int = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    stop: Collection[int] = (),
) -> Iterator[int]:
    """The ids that follow `prompt`, one by one, up to any of `stop`. On a mesh, all ranks call it and get the same."""
    sampling = Sampling(max_tokens, temperature, top_k, top_p, seed, stop)
    if step.plan.mesh.size == 1:
        return sampling.continuation(CachedDecoder(step.plan.model, state.params), prompt)
    return sampling.continuation(ShardedDecoder(step, state), prompt)
