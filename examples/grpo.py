"""Online RL by GRPO (arXiv 2402.03300), with a reward in plain Python. A tiny model learns to sort digits.

python examples/grpo.py
torchrun --nproc-per-node 2 examples/grpo.py

For a real model, take `base = ft.pretrained(name)`, `base.model`, `init(weights=base)` and `base.tokenizer`.
"""

import random
from dataclasses import replace

import torch

import ftrain as ft

DIGITS, ASK, PROMPTS, GROUP, NEW_TOKENS, LONGEST = 6, 6, 16, 8, 3, 8


def prompts_at(step):
    """Two to five digits, and the token that asks for an answer."""
    draw = random.Random(step)
    return [[*draw.choices(range(DIGITS), k=draw.randint(2, 5)), ASK] for _ in range(PROMPTS)]


def reward(prompt, answer):
    """The share of the answer that is the prompt's largest digits, in falling order."""
    wanted = sorted(prompt[:-1], reverse=True)[:NEW_TOKENS]
    return sum(digit == right for digit, right in zip(answer, wanted, strict=False)) / len(wanted)


def clipped_policy_gradient(outputs, batch, clip=0.2):
    ratio = (ft.objectives.score(outputs, batch["targets"]).log_probs - batch["sampled_log_probs"]).exp()
    gains = torch.minimum(ratio * batch["advantages"], ratio.clamp(1 - clip, 1 + clip) * batch["advantages"])
    is_sampled = batch["targets"] != -100
    return -(gains * is_sampled).sum(), is_sampled.sum()


def batch_of(prompts, completions, advantages):
    """Rows of one length, so that the step is compiled once. Only the sampled tokens are targets."""
    tokens, targets = torch.zeros(len(prompts), LONGEST).long(), torch.full((len(prompts), LONGEST), -100)
    log_probs = torch.zeros(len(prompts), LONGEST)
    for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        inputs = [*prompt, *completion.ids[:-1]]
        sampled = slice(len(prompt) - 1, len(inputs))
        tokens[row, : len(inputs)] = torch.tensor(inputs)
        targets[row, sampled] = torch.tensor(completion.ids)
        log_probs[row, sampled] = torch.tensor(completion.log_probs)
    advantages = advantages[:, None].expand(-1, LONGEST)
    return {"tokens": tokens, "targets": targets, "sampled_log_probs": log_probs, "advantages": advantages}


def train(mesh, steps=300):
    """Yields the mean reward of each round of samples."""
    model = replace(ft.models.llama(layers=2, width=64, vocab=DIGITS + 1), objective=clipped_policy_gradient)
    optimizer = ft.optim.chain(ft.optim.clip_by_global_norm(1.0), ft.optim.adamw(5e-4, weight_decay=0))
    init, step = ft.compile(model, optimizer, mesh=mesh, donate=True)
    state = init(seed=0)
    for number in range(steps):
        prompts = [prompt for prompt in prompts_at(number) for _ in range(GROUP)]
        completions = ft.sample(step, state, prompts, NEW_TOKENS, temperature=1.0, batch=len(prompts))
        rewards = torch.tensor([reward(*each) for each in zip(prompts, (c.ids for c in completions), strict=True)])
        groups = rewards.view(PROMPTS, GROUP)
        advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        batch = batch_of(prompts, completions, advantages.flatten())
        for _ in range(2):
            state = step(state, batch)
        yield float(rewards.mean())


if __name__ == "__main__":
    for number, mean in enumerate(train(ft.mesh(fsdp=-1))):
        if number % 20 == 0:
            print(f"round {number}: reward {mean:.3f}")
