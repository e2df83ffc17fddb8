"""Typed functions over the ops.

A list may be empty, and may mix dtypes and devices. One variable may stand for a list of one. Each
number is one value for all tensors, or one for each, and may be a Python or NumPy number, a tensor,
a variable or a list. A tensor that was read from a variable before an update keeps its value.

A float64 variable has float64 slots. Any other is computed in float32, and its slots are float32,
bfloat16 or int8, or float16 for a float16 variable. An int8 slot is flat: it has 17 elements for
every 16 of its variable, whose number is first rounded up, and zeros stand for zeros. Give a `seed`
if a weight or a slot has fewer than 32 bits, or small steps are lost and second moments stall.

A call makes one op for each device and dtype, or several if the list is long. Bad input changes no
variable even then. A fault that a trace can see raises `ValueError` or `TypeError`, and one that
only the kernel can see raises a `tf.errors.OpError` with the raw op's names. A variable that comes
twice is refused. In a list of more than 1024, a `ForeachZero` op checks that. If the variables are
a `tf.function`'s arguments, this delays its first call by a time that grows with the square of
their number.

The same inputs give the same bits, whatever else is in the list, as long as the `ids` stay the
same. That leaves out a NaN's sign and payload, the last bit of a norm whose order needs `pow`, a
global norm over a list in another order, Muon's products, float64 denormals on a GPU, and a result
within half a unit of the least normal number, which Arm flushes before rounding and x86 after.

Denormals are read and written as zero, as in TensorFlow's kernels, but for those of float16. A
rule's norms are summed in float64, so only float64 values beyond about 1e154 overflow, and those
below 1e-154 vanish. A coefficient, such as a trust ratio, that does not fit the dtype of the step
becomes that dtype's largest or least normal number.
"""

from fusedopt.ops import norm_gradients  # noqa: F401
from fusedopt.ops.adagrad_ops import apply_adagrad, apply_ftrl, apply_rowwise_adagrad
from fusedopt.ops.adam_ops import apply_adam, fused_adamw
from fusedopt.ops.adam_variant_ops import (
    apply_adamax,
    apply_lamb,
    apply_nadam,
    apply_schedule_free_adamw,
)
from fusedopt.ops.lars_ops import apply_lars, lars
from fusedopt.ops.norm_ops import foreach_norm, vector_norm
from fusedopt.ops.operands import SharedArguments
from fusedopt.ops.rmsprop_ops import apply_adadelta, apply_adafactor, apply_rmsprop
from fusedopt.ops.rules import RULES
from fusedopt.ops.sgd_ops import apply_lion, apply_sgd
from fusedopt.ops.zero_ops import foreach_zero

__all__ = [
    "RULES",
    "SharedArguments",
    "apply_adadelta",
    "apply_adafactor",
    "apply_adagrad",
    "apply_adam",
    "apply_adamax",
    "apply_ftrl",
    "apply_lamb",
    "apply_lars",
    "apply_lion",
    "apply_nadam",
    "apply_rmsprop",
    "apply_rowwise_adagrad",
    "apply_schedule_free_adamw",
    "apply_sgd",
    "foreach_norm",
    "foreach_zero",
    "fused_adamw",
    "lars",
    "vector_norm",
]
