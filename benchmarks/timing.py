"""Interleaved timing. A shared machine drifts, so only times from one round are compared."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Step = Callable[[], Any]
Times = dict[str, list[float]]

_MOST_CALLS, _SECONDS_PER_TURN = 4, 0.4
_ORDER = random.Random(0)


def interleave(steps: Mapping[str, Step], rounds: int) -> Times:
    """Returns each contender's seconds per call, round by round.

    In a round, each takes one turn, in a shuffled order. A turn is as many calls as fit in 0.4 s,
    from one to four, and counts as their median. The first of several is left out, as the last
    contender's threads may still be spinning.
    """
    calls = {}
    for name, step in steps.items():
        step()  # It may trace and compile.
        calls[name] = min(max(int(_SECONDS_PER_TURN / seconds_of(step)), 1), _MOST_CALLS)
    seconds: Times = {name: [] for name in steps}
    for name in _turns(steps, rounds):
        turn = [seconds_of(steps[name]) for _ in range(calls[name])]
        seconds[name].append(statistics.median(turn[1:] or turn))
    return seconds


def first_calls(makers: Mapping[str, Callable[[], Step]], rounds: int) -> Times:
    """Like `interleave`, for work that happens once: a turn makes a step, and times one call."""
    seconds: Times = {name: [] for name in makers}
    for name in _turns(makers, rounds):
        step = makers[name]()
        gc.collect()  # The last turn's graph.
        seconds[name].append(seconds_of(step))
    return seconds


def ratio_quartiles(numerators: list[float], denominators: list[float]) -> list[float]:
    return statistics.quantiles([a / b for a, b in zip(numerators, denominators, strict=True)], n=4)


def _turns(contenders: Iterable[str], rounds: int) -> Iterator[str]:
    names = list(contenders)
    for _ in range(rounds):
        yield from _ORDER.sample(names, len(names))


def seconds_of(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
