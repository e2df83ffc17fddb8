"""The ApplyLars and LARS ops."""

import collections
from typing import Any, Literal, TypeAlias, get_args

import tensorflow as tf

from fusedopt._library import raw_ops
from fusedopt.ops import batches, dispatch, lists, scalars, sparse
from fusedopt.ops.lists import Gradients, Tensors, Variables
from fusedopt.ops.operands import Extras, Operands
from fusedopt.ops.scalars import NON_NEGATIVE, UP_TO_ONE, PerTensor

Variant: TypeAlias = Literal["paper", "optax", "timm"]

tf.no_gradient("Fusedopt>LARS")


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
    step: PerTensor | None = None,
    **extras: Any,
) -> tf.Tensor:
    """Applies one LARS step in place: norms, trust ratio, decay, momentum and update.

    Each number is one value for all tensors or one per tensor. Bad input changes no variable.

    >>> w, velocity = tf.Variable([3.0, 4.0]), tf.Variable([0.0, 0.0])
    >>> _ = apply_lars([w], [tf.constant([0.0, 100.0])], [velocity], lr=1.0, trust_coefficient=0.1)
    >>> print(w.numpy().round(4))
    [3.  3.5]

    Args:
        params: The variables: float32, float64, float16 or bfloat16, in any mix.
        grads: Their gradients, dense or sparse, of the same shapes and dtypes. Never written.
            A variable whose gradient is None is left alone, with its velocity.
        momentums: Their velocities, of each variable's dtype or, unless that is float64, float32
            or bfloat16.
        lr: The learning rate.
        momentum: The velocity's decay rate, in [0, 1].
        weight_decay: L2 decay: `weight_decay * param` is added to the gradient.
        trust_coefficient: Scales the trust ratio. The ratio is 1 where either norm is 0.
        epsilon: Added to the trust ratio's denominator.
        nesterov: Whether to use Nesterov momentum.
        variant: Whose definition to follow. See `fusedopt.LARS`.
        clip_trust: Whether to replace the ratio with `min(ratio / lr, 1)`, as LARC does.
        adapt: Where false, the ratio is 1 and no norm is taken.
        step: This update's number, from 1. Only `seed` needs it.
        **extras: `grad_scale`, `found_inf` and the other members of `ops.operands.Extras`.

    Returns:
        Whether the step was taken, as a scalar.
    """
    operands = Operands(
        {"params": params, "momentums": momentums}, "grads", grads, Extras(**extras)
    )
    n = len(operands)
    inputs = {
        "step": [] if step is None else [scalars.step(step, n)],
        "lr": scalars.real("lr", lr, n, NON_NEGATIVE),
        "momentum": scalars.real("momentum", momentum, n, UP_TO_ONE),
        "weight_decay": scalars.real("weight_decay", weight_decay, n, NON_NEGATIVE),
        "trust_coefficient": scalars.real("trust_coefficient", trust_coefficient, n, NON_NEGATIVE),
        "epsilon": scalars.real("epsilon", epsilon, n, NON_NEGATIVE),
        "adapt": scalars.switch("adapt", adapt, n),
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


@tf.autograph.experimental.do_not_convert
def lars(
    weights: Tensors,
    grads: Gradients,
    weight_decay: PerTensor,
    trust_coefficient: PerTensor = 0.001,
    epsilon: PerTensor = 1e-5,
) -> list[tf.Tensor]:
    """Returns each gradient with L2 decay added, times its trust ratio. It writes nothing.

    The ratio is `trust_coefficient * |w| / (|g| + weight_decay * |w| + epsilon)`, or 1 where either
    norm is 0. Give the result to any optimizer.

    >>> [scaled] = lars([tf.constant([3.0, 4.0])], [tf.constant([0.0, 100.0])], 0.0, 0.1)
    >>> print(scaled.numpy().round(4))
    [0.  0.5]

    Args:
        weights: Variables or tensors: float32, float64, float16 or bfloat16, in any mix.
        grads: Their gradients, of the same shapes and dtypes. None gives None.
        weight_decay: One value for all tensors or one per tensor, as are the next two.
        trust_coefficient: Scales the trust ratio.
        epsilon: Added to the trust ratio's denominator.
    """
    weights, grads = lists.as_list("weights", weights), lists.as_list("grads", grads)
    lists.check_same_length("grads", grads, "weights", weights)
    given = {
        "weight_decay": weight_decay,
        "trust_coefficient": trust_coefficient,
        "epsilon": epsilon,
    }
    inputs = {name: scalars.real(name, x, len(grads), NON_NEGATIVE) for name, x in given.items()}
    inputs = tf.nest.map_structure(scalars.tensor, inputs)
    groups = collections.defaultdict(list)
    for i, grad in enumerate(grads):
        if grad is not None:
            weight = weights[i] = lists.float_tensor(f"weights[{i}]", weights[i])
            grads[i] = sparse.dense(lists.gradient("grads", i, grad, f"weights[{i}]", weight))
            groups[weight.dtype].append(i)
    for _, positions in batches.of_groups(groups):
        pairs = ([tensors[i] for i in positions] for tensors in (weights, grads))
        for i, scaled in zip(
            positions, raw_ops.fusedopt_lars(*pairs, **inputs, positions=positions), strict=True
        ):
            grads[i] = scaled
    return grads
