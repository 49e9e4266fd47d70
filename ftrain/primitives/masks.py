"""Which keys a query sees, and attention in plain torch for any such mask."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from ftrain.core.errors import UserError
from ftrain.core.torch_internals import pytree

QUERY_BLOCK = 512
"""The most queries that one mask covers, so that a long row never needs a mask of seq x seq."""

Sdpa = Callable[..., Tensor]
"""A function with the arguments and the result of torch's `scaled_dot_product_attention`."""


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """The mask, scale and cap of one attention layer.

    Args:
        causal: Whether a query sees no later key.
        window: A query sees only keys that are fewer than this many places behind it.
        documents: [batch, seq]. A query sees only the keys that share its number.
        ends: [batch, seq]. A key is seen only by the queries before this place in its row, so that texts which
            follow each other can share a beginning. It needs `causal`, and a window then counts visible keys.
        scale: What the scores are multiplied by. The default is `head_dim ** -0.5`.
        cap: Scores become `cap * tanh(scores / cap)`. No fused kernel does that, so it is slower.
    """

    causal: bool = True
    window: int | None = None
    documents: Tensor | None = None
    ends: Tensor | None = None
    scale: float | None = None
    cap: float | None = None

    def __post_init__(self) -> None:
        if any(each is not None and not each > 0 for each in (self.window, self.cap)):
            raise UserError(f"Attention's window is {self.window} and its cap {self.cap}. Give None, or above 0.")
        if self.ends is not None and not self.causal:
            raise UserError("Attention with `ends` must be causal.")

    def needs_mask(self, spans: Sequence[range], length: int) -> bool:
        """Returns whether the queries at `spans` need a mask beyond a fused kernel's own causal flag."""
        is_cut = self.causal and list(spans) != [range(length)]
        return (self.window or length) < length or self.documents is not None or self.ends is not None or is_cut

    def blocks(self, spans: Sequence[range], size: int, length: int) -> Iterator[tuple[range, range]]:
        """Yields the positions of each block of up to `size` queries, and of the keys that any of them may see."""
        for block in (span[start : start + size] for span in spans for start in range(0, len(span), size)):
            first = max(0, block.start - self.window + 1) if self.window and self.ends is None else 0
            yield block, range(first, block.stop if self.causal else length)

    def keys_seen(self, length: int) -> float:
        """Returns the mean number of keys that a query attends to, in a row of `length` that is one document."""
        reach = min(length, self.window or length)
        return reach * (1 - reach / (2 * length)) if self.causal else length

    def keys_seen_by_last(self, queries: int, length: int) -> float:
        """Returns the same for only the last `queries` of the row, such as those of a cp rank."""
        earlier = length - queries
        if not self.causal or not earlier:
            return self.keys_seen(length)
        return (length * self.keys_seen(length) - earlier * self.keys_seen(earlier)) / queries

    def visible(self, block: range, seen: range, device: torch.device) -> Tensor:
        """Returns [batch or 1, 1, queries, keys]: whether each query of `block` sees each key of `seen`."""
        queries, keys = (torch.arange(each.start, each.stop, device=device) for each in (block, seen))
        behind, length = queries[:, None] - keys, max(block.stop, seen.stop)
        if self.ends is None:
            mask = ((behind >= (0 if self.causal else -length)) & (behind < (self.window or length)))[None, None]
        else:
            mask = (behind == 0) | (
                (behind > 0) & (queries[:, None] < self.ends[:, None, None, seen.start : seen.stop])
            )
            mask = mask & (mask.sum(-1, keepdim=True) - mask.cumsum(-1) < self.window) if self.window else mask
        if self.documents is None:
            return mask
        own, other = (self.documents[:, None, each.start : each.stop] for each in (block, seen))
        return mask & (own[..., :, None] == other[..., None, :])


pytree.register_dataclass(AttentionOptions)


def attend(
    q: Tensor, k: Tensor, v: Tensor, spans: Sequence[range], options: AttentionOptions, sdpa: Sdpa | None = None
) -> Tensor:
    """Attends from the queries at the positions in `spans` to the keys of the whole row, at the default scale."""
    sdpa = sdpa or F.scaled_dot_product_attention
    length = k.shape[1]
    if not options.needs_mask(spans, length) and not options.cap:
        return _attend_under(q, k, v, None, options, sdpa)
    blocks, outputs = list(options.blocks(spans, QUERY_BLOCK, length)), []
    for (block, seen), queries in zip(blocks, q.split([len(block) for block, _ in blocks], dim=1), strict=True):
        keys, values = (x[:, seen.start : seen.stop] for x in (k, v))
        outputs.append(_attend_under(queries, keys, values, options.visible(block, seen, q.device), options, sdpa))
    return torch.cat(outputs, dim=1)


def _attend_under(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: AttentionOptions, sdpa: Sdpa
) -> Tensor:
    """Computes attention under the given mask or, if that is None, under the options' causal flag alone."""
    if mask is not None:
        # CUDA's only fused kernel that takes a mask has no grouped queries.
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    q, k, v = (rearrange(x, "batch seq heads dim -> batch heads seq dim") for x in (q, k, v))
    if options.cap and mask is not None:
        y = capped_attention(q, k, v, mask, options.cap)
    else:
        is_causal, is_grouped = options.causal and mask is None, q.shape[1] != k.shape[1]
        y = sdpa(q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped)
    return rearrange(y, "batch heads seq dim -> batch seq heads dim")


def capped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cap: float) -> Tensor:
    """Does what torch's `scaled_dot_product_attention` does, with a soft cap on the scores."""
    scores = cap * torch.tanh((q @ k.mT).float() * (q.shape[-1] ** -0.5 / cap))
    return scores.masked_fill(~mask, -torch.inf).softmax(-1).to(v.dtype) @ v
