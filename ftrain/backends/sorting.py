"""Sorts each token's picks, such as its experts, into bins; and moves rows between the two orders."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ftrain.backends.operators import operator


class Sorting(NamedTuple):
    """The order that sorts [tokens, picks] by bin."""

    order: Tensor
    """For each sorted row, the flat index of its pick."""
    places: Tensor
    """[tokens, picks]: each pick's sorted row."""
    ends: Tensor
    """Where each bin's rows end."""

    @staticmethod
    def of(picks: Tensor, bins: int) -> "Sorting":
        return Sorting(*sort_picks(picks, bins))

    def cut(self, rows: int) -> "Sorting":
        """Leaves out all but the first `rows`, such as the picks that are past the last bin."""
        return self._replace(order=self.order[:rows])

    def spread(self, x: Tensor) -> Tensor:
        """Returns, for each sorted row, its token's row of `x`."""
        return F.embedding(self.order // self.places.shape[1], x)

    def collect(self, rows: Tensor, fuses: bool = False) -> Tensor:
        """Adds up each token's sorted rows, in a fixed order. With `fuses`, none is cut, and Inductor will do it."""
        return F.embedding(self.places, rows).sum(1) if fuses else add_up_rows(rows, self.places)

    def of_picks(self, values: Tensor) -> Tensor:
        """Returns [rows, 1], each sorted row's entry of `values`, [tokens, picks]."""
        return F.embedding(self.order, values.reshape(-1, 1))

    def to_picks(self, values: Tensor) -> Tensor:
        """Undoes `of_picks`, with 0 for a pick that was cut."""
        return F.embedding(self.places, F.pad(values, (0, 0, 0, self.places.numel() - len(values))))[..., 0]


def _sort_picks(picks: Tensor, bins: int) -> tuple[Tensor, Tensor, Tensor]:
    # A radix sort takes a pass for each byte.
    ordered, order = picks.flatten().to(torch.int16 if bins < 1 << 15 else torch.int32).sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    numbers = torch.arange(bins, dtype=ordered.dtype, device=order.device)
    return order, places.view(picks.shape), torch.searchsorted(ordered, numbers, right=True, out_int32=True)


def _add_up_rows(rows: Tensor, places: Tensor) -> Tensor:
    if len(rows) == places.numel() > 0:
        return F.embedding_bag(places, rows, mode="sum")
    is_kept = places < len(rows)
    # `places[is_kept]` would make the host wait for its length, which is known. Cut picks all land in a spare slot.
    slots = torch.where(is_kept.flatten(), is_kept.flatten().cumsum(0) - 1, len(rows))
    kept = places.new_empty(len(rows) + 1).scatter_(0, slots, places.flatten())[:-1]
    counts = is_kept.sum(1)
    return F.embedding_bag(kept, rows, counts.cumsum(0) - counts, mode="sum")


sort_picks = operator(
    _sort_picks,
    lambda x, bins: (x.new_empty(x.numel()), x.new_empty(x.shape), x.new_empty(bins, dtype=torch.int32)),
)
add_up_rows = operator(_add_up_rows, lambda rows, places: rows.new_empty(len(places), rows.shape[1]))
