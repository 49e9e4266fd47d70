"""Contenders in one process, timed in turns so that the machine's drift falls on all alike."""

import time
from statistics import median


def seconds_of(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def median_seconds(contenders, rounds):
    """By name. A first round, which may compile, does not count."""
    turns = [{name: seconds_of(work) for name, work in contenders.items()} for _ in range(1 + rounds)]
    return {name: median(turn[name] for turn in turns[1:]) for name in contenders}
