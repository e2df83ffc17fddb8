"""Issues an update's ops, each for variables of one device and one pair of dtypes."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from fusedopt import _gpu
from fusedopt.ops import batches, scalars, sparse
from fusedopt.ops.operands import Operands


def run(
    op: Callable[..., tf.Tensor],
    operands: Operands,
    slot_names: Sequence[str],
    inputs: Mapping[str, scalars.Converted | list[scalars.Converted]],
    **attrs: Any,
) -> tf.Tensor:
    """Applies a raw op to all of `operands`, or to none of them if any group's input is bad.

    Args:
        op: The generated wrapper.
        operands: The checked lists.
        slot_names: The op's slot inputs. Those beyond `operands.slots` are left empty.
        inputs: The op's scalar inputs, for the whole list.
        **attrs: The op's own attrs.

    Returns:
        Whether the step was taken. It was not if there is no gradient.
    """
    if all(grad is None for grad in operands.grads):
        return tf.constant(False)
    if attrs.get("lazy") and operands.averages:
        raise ValueError("`lazy` cannot be used with `averages`, whose every row moves.")
    if operands.inputs["seed"] and isinstance(inputs["step"], list) and not inputs["step"]:
        raise ValueError("`seed` needs `step`.")
    # Under a strategy, `handle` is the current replica's.
    weights = [weight.handle for weight in operands.weights]
    groups = collections.defaultdict(list)
    for i, (handle, grad) in enumerate(zip(weights, operands.grads, strict=True)):
        if grad is not None:
            has_master = operands.remainders[i] is not None
            groups[handle.device, grad.dtype, operands.slots[0][i].dtype, has_master].append(i)

    inputs = tf.nest.map_structure(scalars.tensor, {**inputs, **operands.inputs})
    shares = batches.of_groups(groups)
    calls = []
    for (device, _, slot_dtype, has_master), positions in shares:
        _gpu.check(device)
        call: dict[str, Any] = {name: [] for name in slot_names}
        for name, slots in zip(slot_names, operands.slots, strict=False):
            call[name] = [slots[i].handle for i in positions]
        call["var"] = [weights[i] for i in positions]
        call["average"] = [operands.averages[i].handle for i in positions if operands.averages]
        call["remainder"] = [operands.remainders[i].handle for i in positions if has_master]
        call.update(_gradients([operands.grads[i] for i in positions]))
        call.update(attrs, Tslot=slot_dtype, **inputs)
        if len(positions) < len(operands):
            # Each op gets the whole list's values, so that on a GPU one bad value skips them all.
            call["positions"] = positions
        calls.append(call)
    handle_inputs = ["var", *slot_names, "average", "remainder"]
    return functools.reduce(tf.logical_and, batches.all_or_none(op, calls, handle_inputs))


def _gradients(grads: list[tf.Tensor | sparse.Coalesced]) -> dict[str, list[tf.Tensor]]:
    indices = []
    if any(isinstance(grad, sparse.Coalesced) for grad in grads):
        dense = tf.constant(0, tf.int64)
        indices = [grad.indices if isinstance(grad, sparse.Coalesced) else dense for grad in grads]
    return {"grad": list(map(sparse.values_of, grads)), "indices": indices}
