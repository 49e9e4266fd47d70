"""Ways to take targets out of a batch."""

import torch


def _only(targets, kept):
    return targets.masked_fill(~kept, -100)


def three_and_a_hundred(targets):
    return _only(targets, torch.arange(100) < torch.tensor([3, 100, 3, 3])[:, None])


def first_half_empty(targets):
    return _only(targets, torch.arange(4)[:, None] >= 2)


def second_half_empty(targets):
    return _only(targets, torch.arange(4)[:, None] == 0)


def all_empty(targets):
    return torch.full_like(targets, -100)


def before_the_cut(targets):
    return _only(targets, torch.arange(16) == 3)


def after_the_cut(targets):
    return _only(targets, torch.arange(16) == 12)
