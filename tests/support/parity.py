"""A short run on any layout, and the same run by plain autograd and torch.optim on whole tensors."""

import os
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
import torch
from torch.distributed.tensor import DTensor

import ftrain as ft
from tests.support.ranks import on_ranks

SIZES = {
    "llama": {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "ffn": 42, "vocab": 101},
    "gpt2": {"layers": 2, "width": 32, "heads": 4, "ffn": 42, "vocab": 101, "context": 64},
    "gemma": {"layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "ffn": 42, "vocab": 101},
    "deepseek": {"layers": 2, "width": 32, "heads": 4, "ffn": 42, "vocab": 101, "kv_latent": 10, "rope_dim": 4},
    "bert": {"layers": 2, "width": 32, "heads": 4, "ffn": 42, "vocab": 101, "classes": ("a", "b", "c")},
}


@dataclass(frozen=True)
class Case:
    family: str = "llama"
    settings: dict = field(default_factory=dict)
    mesh: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    optimizer: str = "sgd"
    clip: float = 0.0
    rows: int = 8
    length: int = 16
    steps: int = 3
    documents: bool = False
    trainable: tuple = ("*",)
    lora: dict | None = None
    mask: object = None
    """A function that may set a batch's targets to -100."""

    def model(self):
        model = ft.models.preset(self.family, **SIZES[self.family] | self.settings)
        model = replace(model, trainable=self.trainable)
        return ft.models.lora(model, **self.lora) if self.lora else model

    def rate(self, step):
        return (0.5 if self.optimizer == "sgd" else 1e-3) * (1 - step / (self.steps + 1))

    def transform(self):
        schedule = ft.optim.linear(self.rate(0), self.steps + 1)
        # A large eps keeps Adam from magnifying the rounding in gradients that are zero by symmetry.
        last = ft.optim.sgd(schedule) if self.optimizer == "sgd" else ft.optim.adamw(schedule, eps=1e-5)
        return ft.optim.chain(*([ft.optim.clip_by_global_norm(self.clip)] if self.clip else []), last)

    def compile(self):
        options = {"compile": False, "precision": "fp32", "device": "cpu"} | self.options
        return ft.compile(self.model(), self.transform(), mesh=ft.mesh(**self.mesh), **options)

    def batch(self, step):
        random = torch.Generator().manual_seed(step)
        shape = (2, self.rows, self.length)
        tokens, targets = torch.randint(self.model().config.vocab, shape, generator=random)
        targets %= len(self.model().config.classes or range(1 << 30))
        # Rows keep very different shares of their targets, which any mean of means would show.
        dropped = torch.rand(shape[1:], generator=random) < torch.linspace(0, 0.9, self.rows)[:, None]
        batch = {
            "tokens": tokens,
            "targets": self.mask(targets) if self.mask else targets.masked_fill(dropped, -100),
        }
        if self.documents:
            batch["documents"] = (torch.rand(shape[1:], generator=random) < 0.2).cumsum(1)
        return batch

    @property
    def ranks(self):
        return ft.Mesh(**self.mesh).size


def whole_tensors(values):
    """Those of the tensors that this rank's stage holds, by path."""
    found = {}
    for path, x in ft.tree.flatten(values).items():
        if not isinstance(x, DTensor) or x.device_mesh.get_coordinate() is not None:
            found[path] = (x.full_tensor() if isinstance(x, DTensor) else x).detach().float().cpu().numpy().copy()
    return found


def train(case):
    init, step = case.compile()
    state, metrics = init(seed=1), []
    for number in range(case.steps):
        state = step(state, case.batch(number))
        metrics.append([float(state.metrics["loss"]), float(state.metrics["grad_norm"])])
    return metrics, whole_tensors(state.params)


def train_with_cache(case, folder):
    from torch._inductor.utils import clear_caches

    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
        clear_caches()
        try:
            return train(case)
        finally:
            clear_caches()


def reference(case):
    model = case.model()
    params = model.init(seed=1)
    named = {p: x for p, x in ft.tree.flatten(params).items() if ft.tree.matches(p, model.trainable)}
    tracked = {path: named.pop(path) for path in list(named) if model.declared[path].update}
    named = {path: x.requires_grad_() for path, x in named.items()}
    groups = [
        {"params": [x], "weight_decay": 0.0 if "norm" in path or "bias" in path else 0.1} for path, x in named.items()
    ]
    if case.optimizer == "sgd":
        optimizer = torch.optim.SGD(named.values())
    else:
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    metrics = []
    for number in range(case.steps):
        total, count, *terms = model.apply(params, case.batch(number), seed=1, step=number)
        loss = total / count.clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(named.values(), case.clip or float("inf"))
        for group in optimizer.param_groups:
            group["lr"] = case.rate(number)
        optimizer.step()
        for path, x in tracked.items():
            x.copy_(model.declared[path].update(x, terms[0][f"statistics/{path}"]))
        added = terms[0].get("balance_loss", 0) if terms else 0
        metrics.append([(loss - added / count.clamp(min=1)).item(), norm.item()])
    return metrics, whole_tensors(params)


def assert_parity(case, tolerance=1e-4, results=None):
    expected_metrics, expected_weights = reference(case)
    seen = set()
    for metrics, weights in results or on_ranks(case.ranks, train, case):
        np.testing.assert_allclose(metrics, expected_metrics, rtol=0, atol=tolerance)
        for path, weight in weights.items():
            np.testing.assert_allclose(weight, expected_weights[path], rtol=0, atol=tolerance, err_msg=path)
        seen |= weights.keys()
    assert seen == expected_weights.keys()


UPDATE_ERRORS = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.05, "bf16-pure": 0.1, "fp8": 0.3}
"""Of a tensor's whole change. A run that updates nothing has an error of 1."""


def assert_close_updates(case, results=None, is_whole=True):
    """For narrow formats: each tensor's change over the run, against the fp32 reference's, relative to its size."""
    (expected_metrics, expected), limit = reference(case), UPDATE_ERRORS[case.options["precision"]]
    start, seen = whole_tensors(case.model().init(seed=1)), set()
    changes = {path: np.linalg.norm(expected[path] - start[path]) for path in start}
    for metrics, weights in results or on_ranks(case.ranks, train, case):
        np.testing.assert_allclose(metrics, expected_metrics, rtol=limit / 2)
        for path, weight in weights.items():
            error, is_trained = np.linalg.norm(weight - expected[path]), ft.tree.matches(path, case.model().trainable)
            # A gradient that is zero by symmetry, as that of the keys' bias, has only its rounding to show.
            size = max(changes[path], 1e-3 * max(changes.values()))
            if case.options["precision"] == "bf16-pure" or not is_trained:
                error = max(0, error - 2**-7 * np.linalg.norm(start[path]))
            assert error <= limit * size, f"{path} is off by {error / size:.3f} of its change"
        seen |= weights.keys()
    assert seen == expected.keys() if is_whole else seen
