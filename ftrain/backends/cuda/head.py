"""The Triton softmax of the head, as an operator and a fast kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ftrain.backends import row_head
from ftrain.backends.fast_kernel import Case, FastKernel, Variant
from ftrain.backends.head import HEAD_OPERATORS, HeadCall
from ftrain.backends.operators import operator


def _softmax_rows_(
    logits: Tensor,
    vocab: int,
    targets: Tensor,
    sums: Tensor,
    finds: bool,
    scales: Tensor | None,
    z_scales: Tensor | None,
    cap: float,
) -> None:
    # Triton is not there on every machine that imports this.
    from ftrain.backends.cuda.kernels.softmax import softmax

    softmax(logits, vocab, targets, sums, finds, scales, z_scales, cap)


softmax_rows_: Any = operator(_softmax_rows_, lambda *_: None, ["logits", "sums"])


def _variant_of(node: fx.Node) -> Variant | None:
    """The vocabulary and the cap are constants in the kernel's code."""
    call = HeadCall.of(node)
    if softmax_rows_ not in call.kernel.calls:
        return None
    return {"dtype": call.x.dtype, "vocab": len(call.head), "cap": call.cap}


def _cases(dtype: torch.dtype, vocab: int, cap: float) -> Iterator[Case]:
    # Ids outside the vocabulary are another rank's, or no target at all.
    targets = torch.tensor([0, vocab - 1, vocab // 2, vocab, -100])
    rows = len(targets)
    logits = 4 * torch.randn(rows, row_head.padded(vocab))
    # One row would overflow without its maximum taken off, and the padding would outweigh another.
    logits[1] += 100
    logits[2, :vocab] -= 40
    logits = logits.to(dtype)
    scales = torch.linspace(0.5, 2, rows)
    sums = torch.zeros(rows, 2)
    yield Case(softmax_rows_, (logits, vocab, targets, sums, True, scales, None, cap))

    # With the vocabulary split over ranks, one pass finds the sums, and another takes those of all ranks.
    yield Case(softmax_rows_, (logits, vocab, targets, sums, True, None, None, cap))
    combined = sums.clone()
    row_head.plain_softmax(logits, vocab, targets, combined, True, None, None, cap)
    combined += 0.5
    z_scales = scales / combined[:, 0].abs().clamp(min=1)
    yield Case(softmax_rows_, (logits, vocab, targets, combined, False, scales, z_scales, cap))


TRITON_SOFTMAX = FastKernel(
    name="Triton softmax head",
    definitions={softmax_rows_: row_head.plain_softmax},
    cases=_cases,
    needs_triton=True,
    called_by=HEAD_OPERATORS,
    variant_of=_variant_of,
    typical={"vocab": 8300, "cap": 0.0},
)
