"""Finds the variables that a config or saved state names in a model whose paths may have changed.

A path can gain or lose the names of outer models, and layers without a name are numbered afresh.
"""

import collections
import re
import zlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from fusedopt.ops.checks import Variable, path_of, shape_of

# The path and the shape of each variable that an optimizer was built on.
Layout = list[list[Any]]

_NUMBER = re.compile(r"_\d+(?=/|$)")


def of(variables: Sequence[Variable]) -> Layout:
    return [[path_of(variable), shape_of(variable)] for variable in variables]


def match(saved: Layout, built: Layout) -> Sequence[int] | None:
    """Returns where each saved variable now stands, or None if this is another model."""
    position_of = {path: i for i, (path, _) in enumerate(built)}
    if len(position_of) == len(built) and sorted(position_of) == sorted(path for path, _ in saved):
        return [position_of[path] for path, _ in saved]
    # Loading keeps the order, which is how Keras matches saved slots to variables too.
    if len(saved) == len(built) and all(map(_same_but_for_loading, saved, built)):
        return range(len(built))
    return None


def digest(variable: Variable) -> int:
    """Tells a weight by its first few values, which are saved and loaded beside its state."""
    with tf.init_scope():
        return zlib.crc32(tf.cast(tf.reshape(variable, [-1])[:64], tf.float32).numpy().tobytes())


def owners(
    saved: Layout, saved_digests: list[int], built: Layout, digests: list[int], may_guess: bool
) -> tuple[dict[int, int], bool]:
    """Returns the saved position of each built variable that has one, and whether order told any.

    Values are the best evidence. Paths come next, and then order, if they contradict nothing.
    """
    found = _paired(
        *(
            [(value, *shape) for (_, shape), value in zip(layout, values, strict=True)]
            for layout, values in [(saved, saved_digests), (built, digests)]
        )
    )

    def add(pairs: dict[int, int]) -> bool:
        count, merged = len(found), pairs | found
        if pairs.items() <= merged.items() and len({*merged.values()}) == len(merged):
            found.update(pairs)
        return len(found) > count

    # Paths that only overlap may have been numbered from another start.
    by_path = _paired(*([(path, *shape) for path, shape in layout] for layout in (saved, built)))
    if len(by_path) == min(len(saved), len(built)):
        add(by_path)
    bare = (
        [(_NUMBER.sub("", path).split("/")[-2:], shape) for path, shape in layout]
        for layout in (saved, built)
    )
    is_guess = may_guess and add(in_order(*bare))
    return found, is_guess


def _paired(saved: Sequence[Any], built: Sequence[Any]) -> dict[int, int]:
    """Pairs equal keys, in order where each list has as many of one."""
    places: dict[Any, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for side, keys in enumerate((built, saved)):
        for i, key in enumerate(keys):
            places[key][side].append(i)
    return {
        i: j
        for here, there in places.values()
        if len(here) == len(there)
        for i, j in zip(here, there, strict=True)
    }


def in_order(saved: Sequence[Any], built: Sequence[Any]) -> dict[int, int]:
    """If one list is the other with some keys left out, returns the pairs that leave no doubt."""
    if len(saved) > len(built):
        return {i: j for j, i in in_order(built, saved).items()}

    def earliest(keys: Sequence[Any], places: range) -> list[int | None]:
        rest = iter(places)
        return [next((i for i in rest if built[i] == key), None) for key in keys]

    first = earliest(saved, range(len(built)))
    last = earliest(saved[::-1], range(len(built))[::-1])[::-1]
    pairs = [(i, j) for j, i in enumerate(first) if i is not None and i == last[j]]
    return {} if None in first else dict(pairs)


def find(wanted: Sequence[str], paths: Sequence[str]) -> list[list[int]]:
    """Returns, for each wanted path, the positions in `paths` that it could mean."""
    whole, ending = collections.defaultdict(list), collections.defaultdict(list)
    for i, path in enumerate(paths):
        whole[path].append(i)
        for end in _endings(path):
            ending[end].append(i)
    return [
        whole[path] or ending[path] or [i for end in _endings(path) for i in whole[end]]
        for path in wanted
    ]


def is_numbered(path: str) -> bool:
    """Whether a layer or the variable has a name such as `dense_3`. The model's own is kept."""
    return _NUMBER.search(path.partition("/")[2] if path.count("/") > 1 else path) is not None


def _same_but_for_loading(one: list[Any], other: list[Any]) -> bool:
    short, long = sorted((_NUMBER.sub("", path) for path, _ in (one, other)), key=len)
    return list(one[1]) == list(other[1]) and (short == long or short in _endings(long))


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(1, len(parts))]
