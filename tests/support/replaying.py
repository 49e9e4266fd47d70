"""A run in which all that a CUDA graph could freeze changes from step to step."""

from dataclasses import dataclass, replace
from unittest import mock

import torch

import ftrain as ft
from tests.support.outside import our_logits
from tests.support.parity import Case, whole_tensors


@dataclass(frozen=True)
class Changing(Case):
    """Every third batch has many documents and many targets, in its last rows. A batch's "weight" scales the loss."""

    def model(self):
        *body, last = (model := super().model()).pieces

        def weighted(p, x, batch, key):
            total, count = last.fn(p, x, batch, key)
            return total * batch["weight"].max() if "weight" in batch else total, count

        return replace(model, pieces=[*body, replace(last, fn=weighted)])

    def batch(self, step):
        random, shape = torch.Generator().manual_seed(step), (self.rows, self.length)
        tokens, targets = torch.randint(101, (2, *shape), generator=random)
        is_dense = (torch.arange(self.rows) >= self.rows // 2)[:, None] & (step % 3 == 1)
        starts = (torch.rand(shape, generator=random).argsort(1) < torch.where(is_dense, 6, 1)).cumsum(1)
        dropped = torch.rand(shape, generator=random) > torch.where(is_dense, 1.0, 0.5)
        return {"tokens": tokens, "targets": targets.masked_fill(dropped, -100), "documents": starts}


def counting_replays(kind):
    return mock.patch.object(kind, "replay", autospec=True, side_effect=kind.replay)


def assert_decoding_follows_a_plain_pass(**options):
    model = Case(settings={"window": 40}).model()
    params = ft.tree.map(lambda x: 8 * x if x.ndim > 1 else x, model.init())
    init, step = ft.compile(model, precision="fp16", **options)
    # The longest passes 256 tokens on its way, which takes a second graph.
    prompts = [[1, 2, 3], [7] * 248, [9], [4, 5]]
    completions = ft.sample(step, init(params=params), prompts, 14, batch=3)
    _assert_log_probs(model, params, prompts, completions)


def sample_between_steps(case, calls, trains=True):
    """Samples with other prompts and other weights in each call, and checks each against a plain pass."""
    init, step = case.compile()
    model = case.model()
    state = init(params=ft.tree.map(lambda x: 8 * x if x.ndim > 1 else x, model.init()))
    for call in range(calls):
        prompts = [[call + 1] * (1 + call % 3), [7, call]]
        completions = ft.sample(step, state, prompts, max_tokens=4)
        weights = whole_tensors(state.params)
        params = ft.tree.refill(model.params, map(torch.from_numpy, weights.values()))
        _assert_log_probs(model, params, prompts, completions)
        other_weights = ft.tree.map(lambda x: -1.2 * x, params)
        state = step(state, case.batch(call)) if trains else init(params=other_weights)


def _assert_log_probs(model, params, prompts, completions):
    for prompt, completion in zip(prompts, completions, strict=True):
        logits = our_logits(model, params, torch.tensor([prompt + completion.ids]))[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), completion.ids]
        torch.testing.assert_close(torch.tensor(completion.log_probs), expected, rtol=0, atol=0.03)
