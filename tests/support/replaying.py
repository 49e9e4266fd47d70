"""A run in which all that a recording could freeze changes from step to step."""

from dataclasses import dataclass, replace
from unittest import mock

import torch

from tests.support.gpu import Tape
from tests.support.parity import Case, train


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


def trained_and_replays(case):
    with counting_replays(Tape) as replay:
        return train(case), replay.call_count
