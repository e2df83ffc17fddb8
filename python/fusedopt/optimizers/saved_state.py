"""An optimizer's variables in Keras's files, and which of them belongs to which weight.

The variables are stored by position, as stock Keras stores them. An HDF5 attribute beside them,
which stock Keras ignores, holds their `Contents`.
"""

import dataclasses
import json
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from fusedopt._warnings import some
from fusedopt.ops.checks import Variable, is_stand_in, path_of
from fusedopt.optimizers import layouts
from fusedopt.optimizers.layouts import Layout

_ATTRIBUTE = "fusedopt_contents"


@dataclasses.dataclass
class Contents:
    rule: str
    weights: Layout
    digests: list[int]  # Of the weights' values. Empty where those are not known.
    # For each variable, its kind and its weight's position. None for one such as the count.
    roles: list[Any]
    scheduled_rate: float = -1  # At the saved count, if it came from a schedule.

    def describe(self, variables: Sequence[int]) -> str:
        roles = [role for i in variables if (role := self.roles[i])]
        kinds = " and ".join(dict.fromkeys(kind for kind, _ in roles))
        weights = [self.weights[at] for at in dict.fromkeys(at for _, at in roles)]
        return f"{kinds} of {some([path or f'a weight of shape {size}' for path, size in weights])}"


@dataclasses.dataclass
class Saved:
    values: list[Any]  # The iteration count first.
    contents: Contents | None  # Stock Keras and release 0.1.0 stored none.

    @property
    def is_trained(self) -> bool:
        return bool(np.any(self.values[0]))


@dataclasses.dataclass
class Waiting:
    """State that has been loaded, and waits for the build or for its weights."""

    saved: Saved
    replaced: list[Any]  # The optimizer's own count and rate, which it has taken the place of.
    was_built: bool


def write(store: MutableMapping[str, Any], saved: Saved) -> None:
    for i, value in enumerate(saved.values):
        store[str(i)] = value.numpy() if hasattr(value, "numpy") else value
        # Of a store in shards, a reader opens the one that has the first variable.
        if i == 0 and saved.contents:
            _attributes(store)[_ATTRIBUTE] = json.dumps(dataclasses.asdict(saved.contents))


def read(store: Mapping[str, Any], most: int | None = None) -> Saved:
    described = _attributes(store).get(_ATTRIBUTE)
    values = [np.asarray(store[str(i)]) for i in range(len(store.keys()))[:most]]
    return Saved(values, Contents(**json.loads(described)) if described else None)


def _attributes(store: Any) -> Any:
    """Keras 3 and tf-keras each wrap the HDF5 group, and a caller may pass a plain dict."""
    group = getattr(store, "_h5_entry_group", getattr(store, "_group", store))
    return getattr(group, "attrs", {})


def is_wrappers(values: Sequence[Any]) -> bool:
    """Whether a LossScaleOptimizer saved these: a count, a rate of 0, and another count."""
    if len(values) < 3 or _is_count(values[1]) or np.any(values[1]):
        return False
    return _is_count(values[2]) and bool(values[2].dtype == values[0].dtype)


def has_loss_scale(values: Sequence[Any]) -> bool:
    """Whether that wrapper was built, so that the inner optimizer's count is its fifth variable."""
    return is_wrappers(values) and len(values) > 4 and _is_count(values[4]) and bool(values[3])


def without_wrapper(saved: Saved) -> Saved:
    """Returns the inner optimizer's part, if a LossScaleOptimizer saved this."""
    own = 4 if has_loss_scale(saved.values) else 2 if is_wrappers(saved.values) else 0
    return Saved(saved.values[own:], saved.contents)


def _is_count(value: Any) -> bool:
    return bool(value.shape == () and value.dtype in (np.int32, np.int64))


def misfit(variables: Sequence[Variable], values: Sequence[Any]) -> str | None:
    """Returns why `values` cannot be those of `variables`, one for one, or None if they can."""
    if len(values) != len(variables):
        return f"It has {len(values)} variables, but the optimizer has {len(variables)}."
    for variable, value in zip(variables, values, strict=True):
        if is_stand_in(variable):
            continue
        if (tf.as_dtype(variable.dtype) == tf.int8) != (np.asarray(value).dtype == np.int8):
            return f"They differ in `state_dtype`, as `{path_of(variable)}` shows."
        if tuple(variable.shape) != np.shape(value):
            return (
                f"It has shape {np.shape(value)} where `{path_of(variable)}` has "
                f"{tuple(variable.shape)}."
            )
        is_remainder = tf.as_dtype(variable.dtype) == tf.int16
        if is_remainder != (np.asarray(value).dtype == np.int16) and np.any(value):
            return f"They differ in `master_weights`, as `{path_of(variable)}` shows."
    return None


@dataclasses.dataclass
class Match:
    """How saved values go into a built optimizer's variables that belong to a weight."""

    sources: dict[int, int]  # By a variable's index, its saved value's.
    losses: list[str]  # Sentences on what is dropped or starts afresh.
    is_guess: bool = False


def match(saved: Saved, variables: Sequence[Variable], own: Contents, loaded: bool) -> Match:
    """`loaded` says that the weights which were saved with this state are known to be in place."""
    wanted = [i for i, role in enumerate(own.roles) if role]
    if saved.contents is None and not misfit(variables, saved.values):
        return Match({i: i for i in wanted}, [])
    theirs = saved.contents or _inferred(saved.values, own)
    if theirs is None or theirs.rule != own.rule:
        return Match({}, [f"Its {len(saved.values)} variables are of another kind or options."])
    if theirs.digests:
        owners, is_guess = layouts.owners(
            theirs.weights, theirs.digests, own.weights, own.digests, may_guess=not loaded
        )
    else:
        shapes = ([shape for _, shape in one.weights] for one in (theirs, own))
        owners, is_guess = layouts.in_order(*shapes), False
    index_of = {tuple(role): i for i, role in enumerate(theirs.roles) if role}
    found = {i: index_of.get((own.roles[i][0], owners.get(own.roles[i][1]))) for i in wanted}
    sources = {i: source for i, source in found.items() if source is not None}
    losses = []
    if dropped := sorted({*index_of.values()} - {*sources.values()}):
        losses.append(f"Nothing here matches its {theirs.describe(dropped)}.")
    if fresh := [i for i in wanted if i not in sources]:
        losses.append(f"It lacks the {own.describe(fresh)}.")
    return Match(sources, losses, is_guess)


def _inferred(values: Sequence[Any], own: Contents) -> Contents | None:
    """Reads `values` as the state of an optimizer with the same options, on other weights."""
    tail = int(any(own.roles) and own.roles[-1] is None)  # Nadam's product.
    head, values = own.roles.count(None) - tail, values[: len(values) - tail]
    runs: list[list[str]] = []  # In each, these kinds take turns for one weight after another.
    last = len(own.weights)
    for kind, position in filter(None, own.roles):
        if position < last:
            runs.append([])
        if kind not in runs[-1]:
            runs[-1].append(kind)
        last = position
    count = (len(values) - head) // max(1, sum(map(len, runs)))
    roles = [[kind, position] for kinds in runs for position in range(count) for kind in kinds]
    if any(own.roles[:head]) or head + len(roles) != len(values):
        return None
    shapes: dict[Any, list[int]] = {}
    for (kind, position), value in zip(roles, values[head:], strict=True):
        fits = shapes.setdefault(position, list(value.shape)) == list(value.shape)
        if not fits or (kind == "remainder") != (value.dtype == np.int16) or value.dtype == np.int8:
            return None
    return Contents(own.rule, [["", shape] for shape in shapes.values()], [], head * [None] + roles)
