"""The CPU's fast kernels, with the cases on which `ftrain doctor` compares them with float64."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftrain.backends.checking.comparing import with_gradients
from ftrain.backends.collectives import Group
from ftrain.backends.cpu import host
from ftrain.backends.cpu.attention import attend_in_blocks
from ftrain.backends.cpu.head import TILED
from ftrain.backends.fast_kernel import Case, FastKernel
from ftrain.core.model import IGNORED
from ftrain.primitives.masks import AttentionOptions, attend


def _in_float64(function: partial, *inputs: Tensor) -> Tensor:
    return function(*[x.double() for x in inputs]).to(inputs[0].dtype)


def _both_passes(fast: partial, plain: partial, dy: Tensor, *inputs: Tensor) -> Case:
    exact = partial(_in_float64, plain)
    return Case(partial(with_gradients, fast), (dy, *inputs), partial(with_gradients, exact))


def _attention_cases(dtype: torch.dtype) -> Iterator[Case]:
    # Short rows and long ones take different code.
    for length, window in ((37, None), (300, 50)):
        documents = (torch.rand(2, length) < 0.02).cumsum(1)
        mask: dict[str, Any] = {
            "spans": [range(length)],
            "options": AttentionOptions(documents=documents, window=window),
        }
        q, dy = torch.randn(2, 2, length, 4, 24, dtype=dtype)
        k, v = torch.randn(2, 2, length, 2, 24, dtype=dtype)
        yield _both_passes(partial(attend_in_blocks, **mask), partial(attend, **mask), dy, q, k, v)


def _tiled_log_probs(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return TILED.score(x, head, targets, targets != IGNORED, None, None, 16, 128, Group("", 1)).log_probs


def _plain_log_probs(x: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(x @ head.T, targets, ignore_index=IGNORED, reduction="none")


def _head_cases(dtype: torch.dtype) -> Iterator[Case]:
    targets = torch.randint(300, (37,))
    targets[::5] = IGNORED
    fast = partial(_tiled_log_probs, targets=targets)
    plain = partial(_plain_log_probs, targets=targets)
    x = torch.randn(37, 24, dtype=dtype)
    head = torch.randn(300, 24, dtype=dtype)
    yield _both_passes(fast, plain, torch.randn(37), x, head)


def _matmul_cases(dtype: torch.dtype) -> Iterator[Case]:
    a = torch.randn(133, 520, dtype=dtype)
    b = torch.randn(520, 261, dtype=dtype)
    yield _both_passes(partial(torch.mm), partial(torch.mm), torch.randn(133, 261, dtype=dtype), a, b)


BLOCKED_ATTENTION = FastKernel(name="blocked attention", cases=_attention_cases)
TILED_HEAD = FastKernel(name="tiled head", cases=_head_cases)
ONEDNN_MATMUL = FastKernel(
    name="oneDNN matmul", cases=_matmul_cases, runs_on=lambda capability: host.onednn_is_faster_and_exact()
)
