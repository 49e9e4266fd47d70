"""An existing nn.Module and a DataLoader, sharded over however many ranks there are.

python examples/torch_module.py
torchrun --nproc-per-node 2 examples/torch_module.py
"""

from itertools import islice

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import ftrain as ft


def loss(module, batch):
    images, labels = batch
    logits = module(images)
    return cross_entropy(logits, labels, reduction="sum"), len(labels), {"accuracy": (logits.argmax(1) == labels).sum()}


def train(mesh, steps=60):
    torch.manual_seed(0)  # So that every rank shuffles alike.
    module = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(8 * 6 * 6, 2))
    images = torch.randn(2048, 1, 8, 8)
    loader = DataLoader(TensorDataset(images, (images.mean((1, 2, 3)) > 0).long()), 32, shuffle=True, drop_last=True)

    init, step = ft.compile(ft.from_module(module, loss), ft.optim.adamw(3e-3), mesh=mesh)
    state = init()
    for batch in islice(loader, steps):
        state = step(state, batch)
        yield float(state.metrics["loss"])
    module.load_state_dict(ft.tree.flatten(ft.whole(state.params)))


if __name__ == "__main__":
    for value in train(ft.mesh(fsdp=-1)):
        print(f"loss {value:.4f}")
