"""Issues a step's ops, each for variables of one rule, one device and one choice of dtypes."""

import collections
import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from fusedopt import _gpu, _notices
from fusedopt._library import raw_ops
from fusedopt.ops import batches, blocks, checks, gradient, private, scalars
from fusedopt.ops.gradient import Gradient
from fusedopt.ops.rules import Rule

_dtype_of = operator.attrgetter("dtype")
_IDS = 2**21
ID = scalars.Range(0, _IDS - 1, "in [0, 2**21)")

# Both go by the names in a rule's descriptor. None stands for a hyperparameter that is not given,
# and an option that is not given is off.
Hyperparameters: TypeAlias = Mapping[str, scalars.Converted | None]
Options: TypeAlias = Mapping[str, bool | str]


@dataclasses.dataclass(slots=True)
class Operand:
    """One weight and what goes with it. Without a gradient, it is left alone."""

    weight: tf.Variable
    grad: Gradient | None
    # Its slots, and then any "average", "gradient_accumulator" and "remainder".
    state: dict[str, tf.Variable]


@dataclasses.dataclass
class Call:
    """One op that has yet to be issued."""

    positions: list[int]  # Of its operands, in the whole list.
    device: str
    # These hold the whole list's values, so that on a GPU one bad value skips every op.
    hyperparameters: dict[str, tf.Tensor]
    others: dict[str, object]  # The op's other inputs and attrs.

    def arguments(self) -> dict[str, object]:
        given = self.hyperparameters
        return {"scalars": list(given.values()), "scalar_names": list(given), **self.others}


def seeds(seed: scalars.Converted | int, ids: scalars.Converted) -> scalars.Converted:
    """Returns the op's `seed`, which differs from one tensor to the next."""
    return seed * _IDS + ids


def run(
    rule: Rule, operands: Sequence[Operand], hyperparameters: Hyperparameters, options: Options
) -> tf.Tensor:
    """Applies a rule to all of `operands`, or to none if any input is bad. Returns which it was."""
    return issue(plan(rule, operands, hyperparameters, options))


def plan(
    rule: Rule,
    operands: Sequence[Operand],
    hyperparameters: Hyperparameters,
    options: Options,
    cut: Callable[[list[int]], list[list[int]]] = batches.cut,
) -> list[Call]:
    """Shares the operands out among ops. `cut` divides the positions that could all go to one."""
    lazy = lazy_tables(rule, operands, hyperparameters, options)
    # The option means nothing for a dense gradient, which may share an op with either kind.
    is_any_lazy = any(lazy.values())
    alike, grads = collections.defaultdict(list), {}
    for i, operand in enumerate(operands):
        if operand.grad is not None:
            grads[i], state = operand.grad, operand.state
            # Under a strategy, `handle` is the current replica's.
            device, is_lazy = operand.weight.handle.device, lazy.get(i, is_any_lazy)
            dtypes = operand.grad.values.dtype, *map(_dtype_of, state.values())
            alike[device, is_lazy, tuple(state), dtypes].append(i)

    given = {name: scalars.tensor(x) for name, x in hyperparameters.items() if x is not None}
    calls = []
    for (device, is_lazy, names, (dtype, *of_state)), positions in alike.items():
        _gpu.check(device)
        chosen = {**options, "lazy": is_lazy}
        slot_dtype = checks.real_dtype(dtype) if names in ((), ("remainder",)) else of_state[0]
        for share in cut(positions):
            others = {
                "rule": rule.name,
                "options": [key if x is True else f"{key}={x}" for key, x in chosen.items() if x],
                "var": [operands[i].weight.handle for i in share],
                "state": [operands[i].state[name].handle for name in names for i in share],
                "state_names": names,
                "Tslot": slot_dtype,
                "positions": share if len(share) < len(operands) else [],
                **gradient.operands([grads[i] for i in share]),
            }
            calls.append(Call(share, device, dict(given), others))
    return calls


@private.stop_recording()
def issue(calls: Sequence[Call], are_guarded: bool = False) -> tf.Tensor:
    """Returns whether the step was taken. It was not if there is no call.

    No op writes until all have checked their inputs, unless the calls `are_guarded`: each then
    waits by itself for whatever could refuse the step.
    """
    if not calls:
        return tf.constant(False)
    _notices.listen()
    arguments = [call.arguments() for call in calls]
    if all("/job:ps/" in call.device for call in calls):
        # Checking first would cost a round trip to each server. They all judge the same scalars,
        # and the gradients' indices have been checked once those are there.
        grads = filter(tf.is_symbolic_tensor, tf.nest.flatten([x["grad"] for x in arguments]))
        with tf.control_dependencies([tf.group(waits)] if (waits := list(grads)) else []):
            results = [raw_ops.fusedopt_apply(**x) for x in arguments]
    elif are_guarded:
        with tf.control_dependencies(batches.check_distinct(arguments, ["var", "state"])):
            results = [raw_ops.fusedopt_apply(**x) for x in arguments]
    else:
        results = batches.all_or_none(raw_ops.fusedopt_apply, arguments, ["var", "state"])
    return results[0] if len(results) == 1 else tf.reduce_all(results)


@private.stop_recording()
def directions(
    rule: Rule, operands: Sequence[Operand], hyperparameters: Hyperparameters, options: Options
) -> tuple[tf.Tensor, dict[int, tf.Tensor]]:
    """As `run`, for a rule that gives directions. It returns those too, by position."""
    widened = [
        dataclasses.replace(x, grad=gradient.Dense(x.grad.widened().dense())) if x.grad else x
        for x in operands
    ]
    _notices.listen()
    applied = []
    found: dict[int, tf.Tensor] = {}
    for call in plan(rule, widened, hyperparameters, options):
        arguments = {x: y for x, y in call.arguments().items() if x not in ("var", "indices")}
        result = raw_ops.fusedopt_direction(**arguments)
        applied.append(result[0])
        found.update(zip(call.positions, result[1], strict=True))
    return tf.reduce_all(applied), found


def lazy_tables(
    rule: Rule, operands: Sequence[Operand], hyperparameters: Hyperparameters, options: Options
) -> dict[int, bool]:
    """Returns, by each table's position, whether its update leaves absent rows alone.

    It does so if it is asked to, or if that changes no result.
    """
    tables = gradient.sparse_positions([x.grad for x in operands])
    if not tables or options.get("lazy") or not rule.rests_at_zero:
        return dict.fromkeys(tables, bool(options.get("lazy")))
    decay = hyperparameters.get("weight_decay", 0)
    decays = np.broadcast_to(scalars.is_tensor(decay) or decay != 0, len(operands))
    restless = {"average", "gradient_accumulator", *(x for x, user in rule.slots.items() if user)}
    return {
        i: not decays[i] and restless.isdisjoint(operands[i].state) and _has_own_rows(operands[i])
        for i in tables
    }


def _has_own_rows(operand: Operand) -> bool:
    in_blocks = any(x.dtype == tf.int8 for name, x in operand.state.items() if name != "remainder")
    return not in_blocks or blocks.has_whole_rows(checks.shape_of(operand.weight))
