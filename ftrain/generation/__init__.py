"""Text from any language model, on any layout: `ft.sample` and `ft.generate`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ftrain.core import keys
from ftrain.core.state import State
from ftrain.generation.batching import stream
from ftrain.generation.sampling import Sampling
from ftrain.runtime.step import Step

ROWS = 32
"""The default number of texts that a data rank generates at once."""


@dataclass(frozen=True)
class Completion:
    """The tokens that were generated for one prompt."""

    ids: list[int] = field(default_factory=list)
    """The new tokens, with the end token if one was drawn."""
    log_probs: list[float] = field(default_factory=list)
    """Each token's log-probability under the model itself, whatever the temperature, `top_k` and `top_p`."""


def sample(
    step: Step,
    state: State,
    prompts: Sequence[Sequence[int]],
    max_tokens: int = 64,
    temperature: float = 1.0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int | None = None,
    stop: Collection[int] | None = None,
    batch: int = ROWS,
) -> list[Completion]:
    """Continues many prompts at once, with a key-value cache and on the step's own layout of the weights.

    On a mesh, all ranks give the same prompts and get the same completions.

    Args:
        step: From `ft.compile`, with or without an optimizer.
        state: Its weights are used, and not changed.
        prompts: The token ids of each, in any lengths.
        max_tokens: The most new tokens for each. A model with learned positions also stops where those end.
        temperature: What the logits are divided by. 0 always takes the likeliest token.
        top_k: Draws from only so many of the likeliest tokens.
        top_p: Draws from the fewest tokens that hold this much probability.
        seed: With a prompt's place in the list, decides its draws, on any mesh. By default it follows from the
            state's seed and step, so that each step of a loop draws afresh.
        stop: The ids that end a text. By default they are the model's own, which `ft.pretrained` knows.
        batch: How many texts each data rank writes at once. The cache grows with it.

    Returns:
        For each prompt, in order, its `.ids` and their `.log_probs`.

    Example:
        >>> init, step = ft.compile(ft.models.llama(layers=1, width=32), compile=False)
        >>> [len(each.ids) for each in ft.sample(step, init(), [[1, 2, 3], [4]], max_tokens=5)]
        [5, 5]
    """
    seed = keys.seed_of(state.seed, "sample", state.step) if seed is None else seed
    sampling = Sampling(max_tokens, temperature, top_k, top_p, seed, step.plan.model.stop if stop is None else stop)
    completions = [Completion() for _ in prompts]
    for token in stream(step, state, prompts, sampling, batch):
        completions[token.prompt].ids.append(token.id)
        completions[token.prompt].log_probs.append(token.log_prob)
    return completions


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
    stop: Collection[int] | None = None,
) -> Iterator[int]:
    """Continues one prompt, and gives each token as soon as it is made. By default it is greedy.

    Args:
        step: From `ft.compile`, with or without an optimizer.
        state: Its weights are used, and not changed.
        prompt: The token ids.
        max_tokens: The most new tokens. A model with learned positions also stops where those end.
        temperature: What the logits are divided by. 0 always takes the likeliest token.
        top_k: Draws from only so many of the likeliest tokens.
        top_p: Draws from the fewest tokens that hold this much probability.
        seed: Decides the draws, on any mesh.
        stop: The ids that end the text. By default there are none, whatever the model's own.

    Returns:
        An iterator over the new ids, without the one that stopped the text.
    """
    stop = step.plan.model.stop if stop is None else stop
    tokens = stream(step, state, [prompt], Sampling(max_tokens, temperature, top_k, top_p, seed, stop), rows=1)
    return (token.id for token in tokens if token.id not in stop)
