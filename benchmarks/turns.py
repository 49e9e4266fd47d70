"""Contenders in one process, timed in turns so that the machine's drift falls on all alike."""

import time
from statistics import median


def median_seconds(contenders, rounds):
    """By name. A first round, which may compile, does not count."""
    seconds = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - started)
    return {name: median(each[1:]) for name, each in seconds.items()}
