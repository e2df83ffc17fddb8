"""What one call of an optimizer op is given, apart from its rule's own numbers."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from fusedopt.ops import lists, scalars
from fusedopt.ops.lists import Gradients, Variable, Variables
from fusedopt.ops.scalars import PerTensor, Scalar

_ID = scalars.Range(0, 2**21 - 1, "in [0, 2**21)")


@dataclasses.dataclass
class Extras:
    """The keyword arguments that `fused_adamw`, `apply_adam` and `apply_lars` share.

    Args:
        grad_scale: The gradients are divided by it.
        found_inf: If true or non-zero, nothing changes.
        clip_factor: It multiplies the unscaled gradients. In [0, 1].
        clip_value: Each element of theirs is then kept within plus and minus this.
        averages: Moving averages of the new weights: float64 for float64, and otherwise float32.
        ema_momentum: Their decay rate, in [0, 1].
        seed: With it, 16-bit results are rounded stochastically, and not to nearest. It needs
            `step`. A whole number in [0, 2**32).
        ids: A whole number for each tensor, on which its random bits depend. By default, its
            position in the list.
        remainders: For each variable None or, for a bfloat16 one, an int16 variable, at first zero.
            The two then hold a float32 weight between them.
    """

    grad_scale: PerTensor | None = None
    found_inf: Scalar | None = None
    clip_factor: PerTensor | None = None
    clip_value: PerTensor | None = None
    averages: Variables | None = None
    ema_momentum: PerTensor | None = None
    seed: Scalar | None = None
    ids: PerTensor | None = None
    remainders: Iterable[Variable | None] | None = None

    def inputs(self, count: int) -> dict[str, list[scalars.Converted]]:
        """Returns the op's optional scalar inputs."""
        skip = [] if self.found_inf is None else [scalars.switch("found_inf", self.found_inf, 1)]
        # The scale may be anything on a step that is skipped, or that might be.
        may_skip = any(tf.is_tensor(flag) or flag for flag in skip)
        ranges = {
            "grad_scale": None if may_skip else scalars.GRAD_SCALE,
            "clip_factor": scalars.UP_TO_ONE,
            "clip_value": scalars.UP_TO_INFINITY,
            "ema_momentum": scalars.UP_TO_ONE,
        }
        inputs = {"found_inf": skip, "seed": []}
        for name, allowed in ranges.items():
            value = getattr(self, name)
            inputs[name] = [] if value is None else [scalars.real(name, value, count, allowed)]
        if self.seed is not None:
            ids = scalars.whole(
                "ids", np.arange(count) if self.ids is None else self.ids, count, _ID
            )
            seed = scalars.whole("seed", self.seed, 1, scalars.SEED)
            inputs["seed"] = [seed * (_ID.most + 1) + ids]
        return inputs


class Operands:
    """One call's variables, slots and gradients, checked against each other.

    Args:
        variable_lists: The weights, then each kind of slot, keyed by the caller's own argument
            names, which errors quote. One variable may stand for a list of one.
        grads_name: The name of the caller's gradient argument.
        grads: One gradient, or None, per weight.
        extras: The rest.
    """

    def __init__(
        self,
        variable_lists: Mapping[str, Variables],
        grads_name: str,
        grads: Gradients,
        extras: Extras,
    ) -> None:
        given = {name: lists.as_list(name, value) for name, value in variable_lists.items()}
        name, *slot_names = given
        given |= lists.if_given("averages", extras.averages)
        single = isinstance(variable_lists[name], Variable)
        if single and not (isinstance(grads, list | tuple) and any(map(tf.is_tensor, grads))):
            grads = [grads]
        grads = lists.as_list(grads_name, grads)
        remainders = lists.if_given("remainders", extras.remainders)
        for other, values in {**given, **remainders, grads_name: grads}.items():
            lists.check_same_length(other, values, name, given[name])
        if grads and ("averages" in given) != (extras.ema_momentum is not None):
            raise ValueError("Give both of `averages` and `ema_momentum`, or neither.")

        unwrapped = lists.distinct_variables(given)
        self.averages = unwrapped.pop("averages", [])
        self.weights, *self.slots = unwrapped.values()
        self.inputs = extras.inputs(len(self.weights))
        self.grads: list[Any] = []
        self.remainders: list[Any] = []
        for i, weight in enumerate(self.weights):
            like, grad = (f"{name}[{i}]", weight), grads[i]
            if grad is not None:
                grad = lists.gradient(grads_name, i, grad, like[0], given[name][i])
            self.grads.append(grad)
            lists.check_replicas(*like)
            if self.averages:
                _check_like(
                    f"averages[{i}]", self.averages[i], *like, lists.real_dtype(weight.dtype)
                )
            self.remainders.append(
                _remainder(i, remainders["remainders"][i], *like) if remainders else None
            )
            dtypes, typed_like = lists.SLOT_DTYPES[weight.dtype], like
            for slot_name, slots in zip(slot_names, self.slots, strict=True):
                slot = f"{slot_name}[{i}]", slots[i]
                lists.check_shape(*slot, *like)
                lists.check_dtype(*slot, *typed_like, dtypes)
                dtypes, typed_like = (slots[i].dtype,), slot

    def __len__(self) -> int:
        return len(self.weights)


def _check_like(
    name: str, value: Any, weight_name: str, weight: tf.Variable, dtype: tf.DType
) -> None:
    lists.check_shape(name, value, weight_name, weight)
    lists.check_dtype(name, value, weight_name, weight, [dtype])


def _remainder(
    position: int, given: Any, weight_name: str, weight: tf.Variable
) -> tf.Variable | None:
    name = f"remainders[{position}]"
    if given is None:
        return None
    if weight.dtype != tf.bfloat16:
        raise TypeError(f"`{name}` must be None, as `{weight_name}` is not bfloat16.")
    remainder = lists.unwrap(name, given)
    _check_like(name, remainder, weight_name, weight, tf.int16)
    return remainder
