"""The rows that every part yields, and the one table that they make."""

import dataclasses
import operator
import sys
from collections.abc import Iterable, Iterator

_COMPARE = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_DECIMALS = 3


@dataclasses.dataclass(frozen=True)
class Row:
    """On some `work`, what contender `above` takes, over what `below` takes."""

    work: str
    above: str
    below: str
    ratio: float
    spread: float | None = None  # Relative to the ratio. None for what is measured once.
    target: str = ""  # Such as "<= 1.15".
    doubt: str = ""  # Why the ratio cannot be trusted.
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # The two's medians.

    @property
    def verdict(self) -> str:
        """Judges the ratio as the table prints it."""
        if self.doubt:
            return f"unsteady ({self.doubt})"
        if not self.target:
            return ""
        sign, bound = self.target.split()
        return "met" if _COMPARE[sign](round(self.ratio, _DECIMALS), float(bound)) else "MISSED"

    def __str__(self) -> str:
        work = f"{self.work}: {self.above} / {self.below}"
        spread = "" if self.spread is None else f"{self.spread:.1%}"
        return _line([work, f"{self.ratio:.{_DECIMALS}f}", spread, self.target, self.verdict])


Rows = Iterator[Row]


def table(rows: Iterable[Row]) -> str:
    """In Markdown."""
    heads = ["work", "ratio", "spread", "target", "verdict"]
    return "\n".join([_line(heads), _line(["---"] * len(heads)), *map(str, rows)])


def progress(line: str) -> None:
    """Standard output is kept for the table."""
    print(line, file=sys.stderr, flush=True)


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
