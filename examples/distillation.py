"""A step of one's own: a frozen teacher's logits go into the batch, and the gradients get a look before the update.

python examples/distillation.py
torchrun --nproc-per-node 2 examples/distillation.py
"""

from dataclasses import replace

import torch

import ftrain as ft


def imitating(model):
    """A Llama whose loss is its divergence from batch["teacher"]."""

    def divergence(p, x, batch, key):
        own = ft.nn.linear(ft.nn.rms_norm(x, p["norm"]), p["head"]).float().log_softmax(-1)
        wanted = batch["teacher"].float().log_softmax(-1)
        return (wanted.exp() * (wanted - own)).sum(), batch["tokens"].numel()

    *body, head = model.pieces
    return replace(model, pieces=[*body, replace(head, fn=divergence)])


def train(mesh, steps=30):
    # A real teacher would be loaded: ft.from_spec(spec).init(), or ft.load(folder, like=teacher_state).
    teacher_init, teacher = ft.compile(ft.models.llama(layers=2, width=128, vocab=64), ft.optim.sgd(0), mesh=mesh)
    student = imitating(ft.models.llama(layers=1, width=32, vocab=64))
    init, step = ft.compile(student, ft.optim.adamw(3e-3), mesh=mesh)
    teacher_state, state = teacher_init(seed=1), init(seed=0)

    def distil(state, batch):
        metrics, grads = step.value_and_grad(state, batch | {"teacher": teacher.logits(teacher_state, batch)})
        return step.update(state, ft.tree.map(lambda g: g.clamp(-0.01, 0.01), grads), metrics)

    for rows in torch.randint(64, (steps, 8, 17), generator=torch.Generator().manual_seed(0)):
        state = distil(state, {"tokens": rows[:, :-1], "targets": rows[:, 1:]})
        yield float(state.metrics["loss"])


if __name__ == "__main__":
    for loss in train(ft.mesh(fsdp=-1)):
        print(f"loss {loss:.4f}")
