"""Adam and AdamW."""

from typing import Any, Literal, TypeAlias

import tensorflow as tf

from fusedopt.ops import operands
from fusedopt.ops.checks import Gradients, Variables
from fusedopt.ops.operands import SharedArguments, given
from fusedopt.ops.scalars import PerTensor

EpsilonMode: TypeAlias = Literal["keras", "torch"]


@tf.autograph.experimental.do_not_convert
def fused_adamw(
    params: Variables,
    grads: Gradients,
    exp_avgs: Variables,
    exp_avg_sqs: Variables,
    max_exp_avg_sqs: Variables = (),
    *,
    step: PerTensor,
    lr: PerTensor,
    beta1: PerTensor = 0.9,
    beta2: PerTensor = 0.999,
    weight_decay: PerTensor = 0.01,
    eps: PerTensor = 1e-8,
    maximize: bool = False,
    use_nesterov: bool = False,
    epsilon_mode: EpsilonMode = "torch",
    lazy: bool = False,
    **shared: Any,
) -> tf.Tensor:
    """Applies one AdamW step in place, as PyTorch's `_fused_adamw_` does.

    Each number is one value for all tensors or one per tensor. Bad input changes no variable.

    >>> w, m, v = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0]), tf.Variable([0.0, 0.0])
    >>> _ = fused_adamw([w], [tf.constant([3.0, -3.0])], [m], [v], step=1, lr=0.1)
    >>> print(w.numpy().round(4))
    [0.899 2.098]

    Args:
        params: The variables: float32, float64, float16 or bfloat16, in any mix.
        grads: Their gradients, dense or sparse, of the same shapes and dtypes. Never written.
            A variable whose gradient is None is left alone, with its slots.
        exp_avgs: First moments, of each variable's dtype or, unless that is float64, float32
            or bfloat16.
        exp_avg_sqs: Second moments.
        max_exp_avg_sqs: Running maxima of the second moments. Giving them means AMSGrad.
        step: This update's number, from 1. The caller increments it.
        lr: The learning rate.
        beta1: The first moment's decay rate, in [0, 1).
        beta2: The second moment's decay rate, in [0, 1).
        weight_decay: Decoupled decay: each step takes `lr * weight_decay` of the weight.
        eps: Added to the root of the second moment.
        maximize: Whether to follow the gradient up.
        use_nesterov: Whether to look ahead as `tf.raw_ops.ResourceApplyAdam` does.
        epsilon_mode: `"torch"` adds `eps` after the root's bias correction, `"keras"` before.
        lazy: Whether to leave alone the rows that a sparse gradient lacks.
        **shared: `grad_scale`, `found_inf` and the other members of `ops.SharedArguments`.

    Returns:
        Whether the step was taken, as a scalar.
    """
    slots = {"exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs, "max_exp_avg_sqs": max_exp_avg_sqs}
    arguments = dict(step=step, lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay, eps=eps)
    options = dict(
        maximize=maximize, use_nesterov=use_nesterov, epsilon_mode=epsilon_mode, lazy=lazy
    )
    return operands.apply(
        "adam",
        {"params": params, **slots},
        ("grads", grads),
        {**arguments, **options, "decoupled_weight_decay": True},
        SharedArguments(**shared),
        renamed={"eps": "epsilon"},
    )


@tf.autograph.experimental.do_not_convert
def apply_adam(
    var: Variables,
    m: Variables,
    v: Variables,
    beta1_power: PerTensor | None,
    beta2_power: PerTensor | None,
    lr: PerTensor,
    beta1: PerTensor,
    beta2: PerTensor,
    epsilon: PerTensor,
    grad: Gradients,
    use_nesterov: bool = False,
    *,
    step: PerTensor | None = None,
    vhat: Variables = (),
    weight_decay: PerTensor = 0.0,
    maximize: bool = False,
    epsilon_mode: EpsilonMode = "keras",
    lazy: bool = False,
    **shared: Any,
) -> tf.Tensor:
    """Applies one Adam step in place, as `tf.raw_ops.ResourceApplyAdam` does, to one or many.

    Each number is one value for all tensors or one per tensor. Bad input changes no variable.

    >>> w, m, v = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0]), tf.Variable([0.0, 0.0])
    >>> _ = apply_adam(w, m, v, 0.9, 0.999, 0.1, 0.9, 0.999, 1e-7, tf.constant([3.0, -3.0]))
    >>> print(w.numpy().round(4))
    [0.9 2.1]

    Args:
        var: A variable or a list of them: float32, float64, float16 or bfloat16, in any mix.
        m: First moments, of each variable's dtype or, unless that is float64, float32
            or bfloat16.
        v: Second moments.
        beta1_power: `beta1` to the power of this update's number, or None if `step` is given.
        beta2_power: The same for `beta2`.
        lr: The learning rate.
        beta1: The first moment's decay rate, in [0, 1).
        beta2: The second moment's decay rate, in [0, 1).
        epsilon: Added to the root of the second moment.
        grad: The gradients, of the variables' shapes and dtypes. Never written.
            A variable whose gradient is None is left alone, with its slots.
        use_nesterov: Whether to step along `beta1 * m + (1 - beta1) * grad`, with the new `m`.
        step: This update's number, from 1, in place of the two powers.
        vhat: Running maxima of the second moments. Giving them means AMSGrad.
        weight_decay: L2 decay: `weight_decay * var` is added to the gradient.
        maximize: Whether to follow the gradient up.
        epsilon_mode: `"keras"` adds `epsilon` before the root's bias correction, `"torch"` after.
        lazy: Whether to leave alone the rows that a sparse gradient lacks.
        **shared: `grad_scale`, `found_inf` and the other members of `ops.SharedArguments`.

    Returns:
        Whether the step was taken, as a scalar.
    """
    count = given(step=step, beta1_power=beta1_power, beta2_power=beta2_power)
    for name in ("beta1_power", "beta2_power"):
        if (name in count) == ("step" in count):
            raise ValueError(f"Give exactly one of `step` and `{name}`; the other must be None.")
    arguments = dict(lr=lr, beta1=beta1, beta2=beta2, epsilon=epsilon, weight_decay=weight_decay)
    options = dict(
        maximize=maximize, use_nesterov=use_nesterov, epsilon_mode=epsilon_mode, lazy=lazy
    )
    variables = {"var": var, "m": m, "v": v, "vhat": vhat}
    return operands.apply(
        "adam", variables, ("grad", grad), count | arguments | options, SharedArguments(**shared)
    )
