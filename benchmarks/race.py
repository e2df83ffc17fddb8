"""Turns contenders' times into ratios that can be trusted, or says that they cannot.

A ratio is the median, over rounds, of the ratio within a round. Its spread is the width of the
median's 95% confidence interval, over the median: a spread of 10% is about 5% either way. A floor
is beaten when some contender's whole interval lies below it, which puts every ratio to that floor
in doubt.

The contenders of a ratio whose spread is over 10%, or whose floor is beaten, race again. The new
rounds join the old ones, so that no run is picked for its result. A ratio that is still in doubt
after the last run is marked as unsteady.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from benchmarks import timing
from benchmarks.results import Row, progress
from benchmarks.timing import Step, Times

LOOP_STEPS = 10
IN_LOOP = " in a loop"  # Marks a contender that takes LOOP_STEPS steps a call.
_CONFIDENCE, _WIDEST_SPREAD = 0.95, 0.10


@dataclasses.dataclass(frozen=True)
class Effort:
    rounds: int  # Of one run.
    runs: int  # The most for one ratio.

    def divided(self, by: int) -> "Effort":
        return dataclasses.replace(self, rounds=max(self.rounds // by, 2))


class Ratio(NamedTuple):
    """One contender's time over another's."""

    above: str
    below: str
    target: str = ""
    is_floor: bool = False  # Whether `below` does only part of the work, and so cannot be beaten.


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's confidence interval of the median, which assumes no distribution.

    Fewer than six values cannot reach the confidence, and give their whole range.
    """
    count, outside = len(values), 0

    def chance_of_missing(left_out: int) -> float:
        return 2 * sum(math.comb(count, k) for k in range(left_out + 1)) / 2**count

    while chance_of_missing(outside + 1) <= 1 - _CONFIDENCE:
        outside += 1
    ordered = sorted(values)
    return ordered[outside], ordered[-1 - outside]


def spread(values: Sequence[float]) -> float:
    low, high = interval(values)
    return (high - low) / statistics.median(values)


def race(
    work: str,
    steps: Mapping[str, Step],
    ratios: Sequence[Ratio],
    effort: Effort,
    measure: Callable[[Mapping[str, Step], int], Times] = timing.interleave,
) -> list[Row]:
    """Returns a row for each ratio."""
    values: dict[Ratio, list[float]] = {ratio: [] for ratio in ratios}
    seconds: Times = collections.defaultdict(list)
    doubts = dict.fromkeys(ratios, "not run")
    for run in range(effort.runs):
        if not doubts:
            break
        names = dict.fromkeys(name for ratio in doubts for name in (ratio.above, ratio.below))
        progress(f"{work}, run {run + 1}")
        latest = measure({name: steps[name] for name in names}, effort.rounds)
        for name, times in latest.items():
            times[:] = [time / (LOOP_STEPS if name.endswith(IN_LOOP) else 1) for time in times]
            seconds[name] += times
            progress(f"  {name:<40}{1e3 * statistics.median(times):10.2f} ms")
        for ratio in doubts:
            pairs = zip(latest[ratio.above], latest[ratio.below], strict=True)
            values[ratio] += [above / below for above, below in pairs]
        doubts = _doubts(values)
    return [
        Row(
            work,
            ratio.above,
            ratio.below,
            statistics.median(own),
            spread(own),
            ratio.target,
            doubts.get(ratio, ""),
            {name: statistics.median(seconds[name]) for name in (ratio.above, ratio.below)},
        )
        for ratio, own in values.items()
    ]


def _doubts(values: Mapping[Ratio, list[float]]) -> dict[Ratio, str]:
    beaten = {x.below for x, own in values.items() if x.is_floor and interval(own)[1] < 1}
    wide = {x: "spread" for x, own in values.items() if spread(own) > _WIDEST_SPREAD}
    return wide | {x: "floor beaten" for x in values if x.below in beaten}
