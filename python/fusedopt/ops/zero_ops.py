"""The ForeachZero op."""

import collections

import tensorflow as tf

from fusedopt import _gpu, _library
from fusedopt.ops import batches, checks
from fusedopt.ops.rules import SLOT_DTYPES

_DTYPES = [*SLOT_DTYPES, tf.int16, tf.int32, tf.int64]


@tf.autograph.experimental.do_not_convert
def foreach_zero(variables: checks.Variables) -> tf.Operation | None:
    """Sets every element of each variable to 0, in place.

    >>> total, count = tf.Variable([1.0, float("nan")]), tf.Variable(7)
    >>> foreach_zero([total, count])
    >>> print(total.numpy(), count.numpy())
    [0. 0.] 0

    Args:
        variables: Of the four floating-point dtypes, int8, int16, int32 or int64, in any mix.

    Returns:
        None, or in a TensorFlow 1 graph the operation to run.
    """
    given = {"variables": checks.as_list("variables", variables)}
    handles, groups = [], collections.defaultdict(list)
    for i, variable in enumerate(checks.distinct_variables(given, _DTYPES)["variables"]):
        checks.check_replicas(f"variables[{i}]", variable)
        handles.append(variable.handle)
        groups[handles[i].device].append(i)
    for device in groups:
        _gpu.check(device)
    calls = [
        {"variables": [handles[i] for i in share], "positions": share}
        for _, share in batches.of_groups(groups)
    ]
    done = batches.all_or_none(_library.raw_ops.fusedopt_foreach_zero, calls, ["variables"])
    return None if tf.executing_eagerly() or tf.inside_function() else tf.group(done)
