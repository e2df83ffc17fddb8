"""The FusedAdamW and ApplyAdam ops."""

from typing import Any, Literal, TypeAlias, get_args

import tensorflow as tf

from fusedopt._library import raw_ops
from fusedopt.ops import dispatch, scalars
from fusedopt.ops.lists import Gradients, Variables, if_given
from fusedopt.ops.operands import Extras, Operands
from fusedopt.ops.scalars import BELOW_ONE, NON_NEGATIVE, PerTensor

EpsilonMode: TypeAlias = Literal["keras", "torch"]

_SLOTS = ("m", "v", "vhat")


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
    **extras: Any,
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
        **extras: `grad_scale`, `found_inf` and the other members of `ops.operands.Extras`.

    Returns:
        Whether the step was taken, as a scalar.
    """
    lists = {"params": params, "exp_avgs": exp_avgs, "exp_avg_sqs": exp_avg_sqs}
    operands = Operands(
        lists | if_given("max_exp_avg_sqs", max_exp_avg_sqs), "grads", grads, Extras(**extras)
    )
    n = len(operands)
    inputs = {
        "step": scalars.step(step, n),
        "epsilon": scalars.real("eps", eps, n, NON_NEGATIVE),
        **_shared_inputs(n, lr, beta1, beta2, weight_decay),
    }
    options = _options(maximize, use_nesterov, epsilon_mode, lazy)
    return dispatch.run(raw_ops.fusedopt_fused_adam_w, operands, _SLOTS, inputs, **options)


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
    **extras: Any,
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
        **extras: `grad_scale`, `found_inf` and the other members of `ops.operands.Extras`.

    Returns:
        Whether the step was taken, as a scalar.
    """
    operands = Operands(
        {"var": var, "m": m, "v": v} | if_given("vhat", vhat), "grad", grad, Extras(**extras)
    )
    n = len(operands)
    powers = {"beta1_power": beta1_power, "beta2_power": beta2_power}
    for name, power in powers.items():
        if (power is None) == (step is None):
            raise ValueError(f"Give exactly one of `step` and `{name}`; the other must be None.")
    inputs = {
        "step": [] if step is None else [scalars.step(step, n)],
        **{
            name: [] if power is None else [scalars.real(name, power, n, BELOW_ONE)]
            for name, power in powers.items()
        },
        "epsilon": scalars.real("epsilon", epsilon, n, NON_NEGATIVE),
        **_shared_inputs(n, lr, beta1, beta2, weight_decay),
    }
    options = _options(maximize, use_nesterov, epsilon_mode, lazy)
    return dispatch.run(raw_ops.fusedopt_apply_adam, operands, _SLOTS, inputs, **options)


def _shared_inputs(
    count: int, lr: PerTensor, beta1: PerTensor, beta2: PerTensor, weight_decay: PerTensor
) -> dict[str, scalars.Converted]:
    return {
        "lr": scalars.real("lr", lr, count, NON_NEGATIVE),
        "beta1": scalars.real("beta1", beta1, count, BELOW_ONE),
        "beta2": scalars.real("beta2", beta2, count, BELOW_ONE),
        "weight_decay": scalars.real("weight_decay", weight_decay, count, NON_NEGATIVE),
    }


def _options(maximize: bool, use_nesterov: bool, epsilon_mode: str, lazy: bool) -> dict[str, Any]:
    """Returns the attrs of both ops, checked."""
    return {
        "lazy": scalars.flag("lazy", lazy),
        "maximize": scalars.flag("maximize", maximize),
        "use_nesterov": scalars.flag("use_nesterov", use_nesterov),
        "epsilon_mode": scalars.choice("epsilon_mode", epsilon_mode, get_args(EpsilonMode)),
    }
