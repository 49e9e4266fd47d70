"""The jobs that follow a fine-tune: DPO with its reference's pass, and batched sampling.

Each contender is a function that does one round of its job, and returns a figure by which to check it.
"""

import random

import numpy as np
import torch
import torch.nn.functional as F

import ftrain as ft
from benchmarks.gpu.peers import DEVICE, adamw_loop, transformers_model
from ftrain.data.examples import Example, Examples
from ftrain.data.mixture import Mixture
from ftrain.data.pair_rows import PairRows
from ftrain.data.pairs import joined


def _texts(job, count, seed):
    """Texts of mixed length, none longer than a quarter of a row."""
    r = random.Random(seed)
    return [r.choices(range(job.config.vocab), k=r.randint(job.length // 8, job.length // 4)) for _ in range(count)]


def _pairs(job):
    """As many as fill the job's rows: each two sides, as ids with marks on those that are learned."""
    prompts, *replies = (_texts(job, 2 * job.rows, seed) for seed in range(3))
    sides = [
        [(np.array(prompt + reply), np.arange(len(prompt + reply)) >= len(prompt)) for reply in two]
        for prompt, *two in zip(prompts, *replies, strict=True)
    ]
    rows = PairRows(Examples.of([Example(*joined(*two)) for two in sides]), job.length, packed=True, keep_order=True)
    return rows, [sides[member] for row in range(job.rows) for member in rows.members(row)]


def our_dpo(job):
    init, step = ft.compile(ft.models.on_pairs(job.model()), job.optimizer(), donate=True, **job.options)
    states, batch = [init()], Mixture([_pairs(job)[0]], job.length).batch(range(job.rows), 0, False)
    batch["reference"] = ft.whole(step.log_probs(states[0], batch)).cpu()

    def train(_):
        # A run of one epoch scores each pair once.
        step.log_probs(states[0], batch).cpu()
        states.append(step(states.pop(), batch))
        return states[0].metrics["loss"]

    return train


def peft_dpo(job):
    """TRL's method with compiled blocks: both sides padded into one batch, and the reference without the adapter."""
    model, sides = transformers_model(job), [side for two in _pairs(job)[1] for side in two]
    ids, learned = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(side[n]) for side in sides], True).to(DEVICE) for n in (0, 1)
    )
    for layer in model.base_model.model.model.layers:
        layer.compile()

    @torch.compile
    def margins(logits):
        log_probs = -F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
        chosen, rejected = (log_probs.view(len(ids), -1) * learned[:, 1:]).sum(1).view(-1, 2).unbind(1)
        return chosen - rejected

    def loss_of(*_):
        with torch.no_grad(), model.disable_adapter():
            reference = margins(model(ids).logits)
        return -F.logsigmoid(0.1 * (margins(model(ids).logits) - reference)).mean()

    return adamw_loop(job, model.parameters(), loss_of)


def our_sampling(job):
    init, step = ft.compile(job.model())
    state, prompts = init(), _texts(job, job.rows, 0)
    return lambda _: sum(len(each.ids) for each in ft.sample(step, state, prompts, job.length, 0.0, stop=()))


def transformers_sampling(job, is_compiled):
    """With a static cache, transformers compiles its decoding step and replays it as a CUDA graph."""
    model, prompts = transformers_model(job).bfloat16().eval(), _texts(job, job.rows, 0)
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(each, True, padding_side="left").to(DEVICE)
        for each in ([*map(torch.tensor, prompts)], [torch.ones(len(prompt), dtype=torch.long) for prompt in prompts])
    )
    settings = {"max_new_tokens": job.length, "do_sample": False, "eos_token_id": None, "use_cache": True}
    settings |= {"cache_implementation": "static"} if is_compiled else {}
    return lambda _: model.generate(ids, attention_mask=mask, **settings)[:, ids.shape[1] :].numel()


CONTENDERS = {
    ("dpo", "ours"): our_dpo,
    ("dpo", "peft"): peft_dpo,
    ("sample", "ours"): our_sampling,
    ("sample", "generate"): lambda job: transformers_sampling(job, False),
    ("sample", "generate-compiled"): lambda job: transformers_sampling(job, True),
}
