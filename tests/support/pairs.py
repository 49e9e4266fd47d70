"""Preference pairs of random letters, as a Case for any layout."""

import random
from dataclasses import dataclass

import numpy as np
import torch

import ftrain as ft
from ftrain.data.examples import Example, Examples
from ftrain.data.mixture import Mixture
from ftrain.data.pair_rows import PairRows
from ftrain.data.pairs import joined
from tests.support.parity import Case


def random_pairs(seed, count, vocab, longest=5):
    """Each a prompt and two replies, as ids."""
    r = random.Random(seed)
    return [[r.choices(range(vocab), k=r.randint(1, longest)) for _ in range(3)] for _ in range(count)]


def rows_of(pairs, length):
    def side(prompt, reply):
        return np.array(prompt + reply), np.arange(len(prompt + reply)) >= len(prompt)

    examples = [Example(*joined(side(prompt, chosen), side(prompt, rejected))) for prompt, chosen, rejected in pairs]
    return PairRows(Examples.of(examples), length, packed=True, keep_order=True)


@dataclass(frozen=True)
class PairsCase(Case):
    def model(self):
        return ft.models.on_pairs(super().model())

    def batch(self, step):
        pairs = random_pairs(step, self.rows * 16, self.model().config.vocab, max(1, self.length // 4))
        rows = rows_of(pairs, self.length)
        rows.reference[:] = -10 * torch.rand(rows.reference.shape, generator=torch.Generator().manual_seed(step))
        return Mixture([rows], self.length).batch(range(self.rows), 0, False)
