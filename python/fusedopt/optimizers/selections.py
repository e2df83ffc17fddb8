"""Which variables an exclusion or a rate factor applies to, and how that is saved."""

import collections
import copy
import dataclasses
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from fusedopt.ops.lists import Variable, as_list, unwrap

# The path and shape of each variable that an optimizer was built on.
Layout = list[list[Any]]


def path_of(variable: Variable) -> str:
    return str(getattr(variable, "path", variable.name))


def _layout_of(variables: Sequence[Variable]) -> Layout:
    return [[path_of(variable), list(variable.shape)] for variable in variables]


def _match_layouts(saved: Layout, built: Layout) -> Sequence[int] | None:
    """Returns where each saved variable now stands, or None if this is another model."""
    position_of = {path: i for i, (path, _) in enumerate(built)}
    if len(position_of) == len(built) and sorted(position_of) == sorted(path for path, _ in saved):
        return [position_of[path] for path, _ in saved]
    # Loading a model can change its paths, as layers without a name are numbered afresh. The order
    # stays, and is how Keras matches saved slots to variables too.
    if [list(shape) for _, shape in saved] == [shape for _, shape in built]:
        return range(len(built))
    return None


@dataclasses.dataclass
class Selection:
    """The variables that one call of a method such as `exclude_from_weight_decay` named."""

    method: str
    patterns: list[str]
    paths: list[str]  # Of `var_list`.
    factor: float  # 0 for an exclusion.
    positions: list[int] | None = None  # In the built list, once that is known.
    variables: list[Variable] | None = None  # `var_list` itself, which a config cannot hold.
    stock_patterns: list[str] | None = None  # What stock Keras would match names against.

    @classmethod
    def of(
        cls,
        method: str,
        var_list: Variable | Iterable[Variable] | None,
        var_names: str | Iterable[str] | None,
        factor: float,
    ) -> "Selection":
        variables = _items("var_list", var_list)
        for i, variable in enumerate(variables):
            unwrap(f"var_list[{i}]", variable)
        patterns = _items("var_names", var_names)
        for i, pattern in enumerate(patterns):
            _check_pattern(f"var_names[{i}]", pattern)
        selection = cls(method, patterns, [path_of(v) for v in variables], factor, None, variables)
        if method == "exclude_from_weight_decay":
            # Stock Keras takes a lone string for a list of letters.
            letters = isinstance(var_names, str)
            selection.stock_patterns = (
                list(map(re.escape, "".join(patterns))) if letters else patterns
            )
        return selection

    def get_config(self) -> dict[str, Any]:
        fields = ("method", "patterns", "paths", "factor", "positions")
        return {field: copy.copy(getattr(self, field)) for field in fields}

    def resolve(self, built: Sequence[Variable], moved: Sequence[int] | None) -> list[int]:
        """Returns the selected positions in `built`. `moved` is from `_match_layouts`."""
        if self.positions is not None and moved is not None:
            return sorted(moved[i] for i in self.positions)
        listed = self._listed(built) if self.variables is not None else self._found_by_path(built)
        selected = set(listed)
        for pattern in self.patterns:
            matches = _matching([pattern], [v.name for v in built])
            matches |= _matching([pattern], [path_of(v) for v in built])
            if not matches:
                self._warn(f"the pattern {pattern!r} matches no variable's name or path.")
            selected |= matches
        if self.stock_patterns is not None:
            stock = listed | _matching(self.stock_patterns, [v.name for v in built])
            if differing := [path_of(built[i]) for i in sorted(selected ^ stock)]:
                self._warn(
                    f"{self.patterns} selects differently than in stock Keras for "
                    f"{_some(differing)}. Stock matches names but not paths, and splits a lone "
                    "string into letters. To silence this, pass those variables in `var_list`."
                )
        return sorted(selected)

    def _listed(self, built: Sequence[Variable]) -> set[int]:
        position_of = {id(unwrap("variables", v)): i for i, v in enumerate(built)}
        found = [position_of.get(id(unwrap("var_list", v))) for v in self.variables or []]
        if found and all(i is None for i in found):
            self._warn(f"`var_list` holds no variable that is being trained: {_some(self.paths)}.")
        return {i for i in found if i is not None}

    def _found_by_path(self, built: Sequence[Variable]) -> set[int]:
        """Finds a saved `var_list`. A path may have gained or lost the names of outer models."""
        whole, ending = collections.defaultdict(list), collections.defaultdict(list)
        for i, variable in enumerate(built):
            whole[path_of(variable)].append(i)
            for end in _endings(path_of(variable)):
                ending[end].append(i)
        found, missing = set(), []
        for path in self.paths:
            shortened = [i for end in _endings(path) for i in whole.get(end, [])]
            candidates = whole.get(path) or ending.get(path) or shortened
            if len(candidates) > 1:
                raise ValueError(
                    f"{self.method}: the config names a variable {path!r}, which could be any of "
                    f"{len(candidates)}. Give the variables distinct names, or build the optimizer "
                    "before saving it."
                )
            found.update(candidates)
            missing += [] if candidates else [path]
        if missing:
            self._warn(f"the config names variables that match none here: {_some(missing)}.")
        return found

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self.method}: {message}", stacklevel=2)


def _items(name: str, value: Any) -> list[Any]:
    if value is None or isinstance(value, str):
        return [value] if value else []
    return list(value) if isinstance(value, set | frozenset) else as_list(name, value)


def _check_pattern(name: str, pattern: Any) -> None:
    if not isinstance(pattern, str):
        raise TypeError(f"`{name}` must be a string. Received: {type(pattern).__name__}")
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"`{name}` is {pattern!r}, not a regular expression: {error}.") from None


def _matching(patterns: Sequence[str], texts: Sequence[str]) -> set[int]:
    return {i for i, text in enumerate(texts) if any(re.search(p, text) for p in patterns)}


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(1, len(parts))]


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")


class Selections:
    """All of one optimizer's selections, in the order they were made."""

    def __init__(self, items: Iterable[Selection] = (), layout: Layout | None = None) -> None:
        self._items = list(items)
        self._layout = layout

    def add(self, selection: Selection, replace: bool) -> None:
        if replace:
            self._items = [item for item in self._items if item.method != selection.method]
        self._items.append(selection)

    def resolve(self, built: Sequence[Variable]) -> None:
        """Fixes which of the variables being built on each selection holds."""
        layout = _layout_of(built)
        moved = None if self._layout is None else _match_layouts(self._layout, layout)
        resolved = [item.resolve(built, moved) for item in self._items]
        for item, positions in zip(self._items, resolved, strict=True):
            item.positions = positions
        self._layout = layout

    def has(self, method: str) -> bool:
        return any(item.method == method for item in self._items)

    def factors(self, method: str) -> npt.NDArray[np.float64]:
        """Returns, per built variable, the product of the factors that `method` gave it."""
        factors = np.ones(len(self._layout or []))
        for item in self._items:
            if item.method == method:
                factors[item.positions] *= item.factor
        return factors

    def get_config(self) -> dict[str, Any] | None:
        if not self._items:
            return None
        layout = copy.deepcopy(self._layout)
        return {"calls": [item.get_config() for item in self._items], "built_on": layout}

    @classmethod
    def from_config(cls, config: dict[str, Any] | None) -> "Selections":
        if config is None:
            return cls()
        return cls([Selection(**call) for call in config["calls"]], config["built_on"])
