"""The ApplyLars op."""

from typing import Literal, TypeAlias, get_args

import tensorflow as tf

from fusedopt._library import raw_ops
from fusedopt.ops import dispatch, scalars
from fusedopt.ops.lists import Gradients, Operands, Variables
from fusedopt.ops.scalars import NON_NEGATIVE, UP_TO_ONE, PerTensor, Scalar

Variant: TypeAlias = Literal["paper", "optax", "timm"]


@tf.autograph.experimental.do_not_convert
def apply_lars(
    params: Variables,
    grads: Gradients,
    momentums: Variables,
    *,
    lr: PerTensor,
    momentum: PerTensor = 0.9,
    weight_decay: PerTensor = 0.0,
    trust_coefficient: PerTensor = 0.001,
    epsilon: PerTensor = 0.0,
    nesterov: bool = False,
    variant: Variant = "paper",
    clip_trust: bool = False,
    adapt: PerTensor = True,
    grad_scale: PerTensor | None = None,
    found_inf: Scalar | None = None,
) -> tf.Operation | None:
    """Applies one LARS step in place: norms, trust ratio, decay, momentum and update.

    Each number is one value for all tensors or one per tensor. Bad input changes no variable.

    >>> w, velocity = tf.Variable([3.0, 4.0]), tf.Variable([0.0, 0.0])
    >>> apply_lars([w], [tf.constant([0.0, 100.0])], [velocity], lr=1.0, trust_coefficient=0.1)
    >>> print(w.numpy().round(4))
    [3.  3.5]

    Args:
        params: The variables: float32, float64, float16 or bfloat16, in any mix.
        grads: Their gradients, of the same shapes and dtypes. Never written.
        momentums: Their velocities, of each variable's dtype, or float32 for a 16-bit one.
        lr: The learning rate.
        momentum: The velocity's decay rate, in [0, 1].
        weight_decay: L2 decay: `weight_decay * param` is added to the gradient.
        trust_coefficient: Scales the trust ratio. The ratio is 1 where either norm is 0.
        epsilon: Added to the trust ratio's denominator.
        nesterov: Whether to use Nesterov momentum.
        variant: Whose definition to follow. See `fusedopt.LARS`.
        clip_trust: Whether to replace the ratio with `min(ratio / lr, 1)`, as LARC does.
        adapt: Where false, the ratio is 1 and no norm is taken.
        grad_scale: If given, the gradients are divided by it.
        found_inf: If true or non-zero, nothing changes.

    Returns:
        None, or in a TensorFlow 1 graph the operation to run.
    """
    operands = Operands({"params": params, "momentums": momentums}, "grads", grads)
    n = len(operands)
    inputs = {
        "lr": scalars.real("lr", lr, n, NON_NEGATIVE),
        "momentum": scalars.real("momentum", momentum, n, UP_TO_ONE),
        "weight_decay": scalars.real("weight_decay", weight_decay, n, NON_NEGATIVE),
        "trust_coefficient": scalars.real("trust_coefficient", trust_coefficient, n, NON_NEGATIVE),
        "epsilon": scalars.real("epsilon", epsilon, n, NON_NEGATIVE),
        "adapt": scalars.switch("adapt", adapt, n),
        **scalars.scale_and_skip(grad_scale, found_inf, n),
    }
    return dispatch.run(
        raw_ops.fusedopt_apply_lars,
        operands,
        ["accum"],
        inputs,
        use_nesterov=scalars.flag("nesterov", nesterov),
        clip_trust=scalars.flag("clip_trust", clip_trust),
        lars_variant=scalars.choice("variant", variant, get_args(Variant)),
    )
