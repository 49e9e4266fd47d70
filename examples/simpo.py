"""An objective of one's own: SimPO (arXiv 2405.14734), a preference loss that needs no reference.

ftrain run specs/preferences.toml objective.name=examples/simpo.py:simpo objective.gamma=1.0
"""

from torch.nn.functional import logsigmoid

import ftrain as ft


def simpo(outputs, batch, beta=2.0, gamma=0.5):
    pairs = ft.objectives.Pairs(outputs, batch)
    (chosen, rejected), (chosen_length, rejected_length) = pairs.log_probs, pairs.lengths
    margin = beta * (chosen / chosen_length - rejected / rejected_length)
    return pairs.sum(-logsigmoid(margin - gamma)), pairs.count, {"accuracy": pairs.sum(margin > 0)}
