// What TensorFlow makes the generated wrappers' docstrings from: a summary line, a description, and
// then `name: text` for each input, attr and output.
#ifndef FUSEDOPT_TF_OPS_OPS_DOCS_H_
#define FUSEDOPT_TF_OPS_OPS_DOCS_H_

#include <string>

namespace fusedopt::docs {

inline const std::string kPositions = R"(
positions: If the caller split a longer list, each tensor's index in it. Errors quote these, and
  an input with more than one value holds that whole list's.)";

inline const std::string kCheckOnly = R"(
check_only: Whether to validate everything and write nothing.)";

inline const std::string kTensors = R"(
var: The weights' handles. XLA takes a tensor of several handles for its first.
grad: The gradients, which are never written.
indices: Optional. For each gradient, its rows as `Fusedopt>Coalesce` sorts them, or a scalar if it
  is dense.
Tslot: The slots' dtype. Give it for float64 variables, and for slots of 8 or 16 bits.
applied: Whether the step was taken.)" +
                                    kCheckOnly + kPositions;

inline const std::string kApply = R"(Applies one step of a rule to a list of variables, in place.

`fusedopt.ops.RULES` has each rule's slots, hyperparameters and options. Bad input changes no variable.
A rule that `gives_direction` needs `Fusedopt>Direction` instead.
The variables have one dtype. A rule's own hyperparameters have no defaults, so give even a 0.

An accumulator goes with the scalar "accumulated". If that is 0, the op only adds the gradient to it.
Otherwise it updates with that sum divided by "accumulated", and clears it. The scalar "seed" is
`2**21 * seed + id` in the terms of the typed functions, so give each variable its own.

Weight decay is L2 without the option "decoupled_weight_decay". With "negative_is_zero", a negative
rate or decay acts as 0. With "counts_from_zero", "step" is the number of updates before this one.
)" + kTensors + R"(
state: For each of `state_names`, a handle for each variable.
scalars: For each of `scalar_names`, a tensor of shape `[]`, or `[N]` for one value per variable.
  Only "after" and "guard", which are ignored but made first, may have any shape or 16 bits.
  "guard" also lets a weight be updated in one pass, before the other gradients are there. The
  others are float64, float32, int64 or bool. A variable for which "left_out" is set stays as
  it is.
rule: Its name, such as "adam".
state_names: Its slots, and optionally "average", "remainder" and "gradient_accumulator".
scalar_names: The hyperparameters that are given, such as "lr".
options: Those that are on, such as "maximize", and choices, such as "epsilon_mode=torch".)";

inline const std::string kDirection =
    R"(Moves the slots of a rule that only gives a direction for each weight, as "muon" does.

The inputs and attrs are those of `Fusedopt>Apply`, without weights or sparse gradients.

state: For each of `state_names`, a handle for each gradient.
grad: The gradients, which are never written.
scalars: For each of `scalar_names`, a tensor of shape `[]`, or `[N]` for one value per gradient.
rule: Its name.
state_names: Its slots, and optionally "gradient_accumulator".
scalar_names: The hyperparameters that are given.
options: Those that are on.
Tslot: The slots' dtype.
applied: Whether the step was taken.
direction: One for each gradient. It is zero if the slots were not moved.)" +
    kPositions;

inline const std::string kSymmetricProduct =
    R"(Multiplies matrices whose product is known to be symmetric, with half the work, on a CPU.

a: A stack of matrices.
b: A stack of the same shape.
product: The lower triangle of each matrix of `a` times the transpose of that of `b`, mirrored.)";

inline const std::string kStep = R"(
Each number has shape `[]`, or `[N]` for one value per variable. An optional input is a list that
is empty when it is not wanted. The numbers are float64, as bfloat16 would round 0.999 to 1.
Bad input changes no variable.
)" + kTensors + R"(
average: Optional. The handles of the weights' moving averages.
remainder: Optional. The handles of int16 variables that extend bfloat16 weights to float32, or of
  int8 ones that extend them to 24 bits. Those need float32 or int8 slots.
lr: The learning rate.
grad_scale: Optional. It divides the gradients.
clip_factor: Optional. It multiplies the unscaled gradients.
clip_value: Optional. Each element of theirs is then kept within plus and minus this.
ema_momentum: Optional. The averages' decay rate.
seed: Optional. With it, results of under 32 bits are rounded stochastically. Give each variable
  its own.
found_inf: Optional. If it is true, nothing changes.)";

inline const std::string kAdam = kStep + R"(
m: The first moments' handles.
v: The second moments' handles.
vhat: Optional. The handles of the second moments' running maxima, for AMSGrad.
beta1: The first moment's decay rate, in [0, 1).
beta2: The second moment's decay rate, in [0, 1).
epsilon: Added to the root of the second moment.
maximize: Whether to follow the gradient up.
lazy: Whether to leave alone the rows that a sparse gradient lacks.
use_nesterov: Whether to step along `beta1 * m + (1 - beta1) * grad`, with the new `m`.
epsilon_mode: "keras" adds `epsilon` before the root's bias correction, and "torch" after.)";

inline const std::string kTrust = R"(
weight_decay: L2 decay: this times the weight is added to the gradient.
trust_coefficient: Scales the trust ratio, which is 1 where either norm is 0.
epsilon: Added to the trust ratio's denominator.)";

inline const std::string kFusedAdamW =
    "Applies one AdamW step to a list of variables, in place.\n" + kAdam + R"(
step: This update's number, from 1. The caller increments it.
weight_decay: Decoupled decay: each step takes `lr * weight_decay` of the weight.)";

inline const std::string kApplyAdam =
    "Applies one Adam step to a list of variables, in place.\n" + kAdam + R"(
step: This update's number, from 1. Give either it or the two powers.
beta1_power: `beta1` to the power of this update's number.
beta2_power: The same for `beta2`.
weight_decay: L2 decay: this times the weight is added to the gradient.)";

inline const std::string kApplyLars =
    "Applies one LARS step to a list of variables, in place.\n" + kStep + kTrust + R"(
accum: The velocities' handles.
step: Optional. This update's number, from 1, which only `seed` needs.
momentum: The velocity's decay rate, in [0, 1].
adapt: Where it is false, the trust ratio is 1.
use_nesterov: Whether to use Nesterov momentum.
clip_trust: Whether to replace the ratio with `min(ratio / lr, 1)`.
lars_variant: Whose definition to follow. See `fusedopt.LARS`.)";

inline const std::string kLars =
    R"(Returns each gradient with L2 decay added, times its trust ratio.

Each number has shape `[]`, or `[N]` for one value per tensor.

weights: The weights' values.
grads: Their gradients.
output: The scaled gradients.)" +
    kTrust + kPositions;

inline const std::string kOrder = R"(
ord: The order: any real number, or an infinity.
dtype: The result's, which may not be narrower than the input's.)";

inline const std::string kVectorNorm = R"(Returns `sum(abs(x) ** ord) ** (1 / ord)` over some axes.

x: The tensor.
axis: The axes, which are taken together as one vector. An empty list means all.
keepdims: Whether those axes stay, with size 1.
norm: The norms.)" + kOrder;

inline const std::string kForeachNorm = R"(Returns the vector norm of each tensor of a list.

tensors: The tensors, whose dtypes may differ.
norms: A vector with one element for each.)" +
                                        kOrder + kPositions;

inline const std::string kForeachZero = R"(Sets every element of each variable to 0, in place.

variables: The variables' handles.)" + kCheckOnly +
                                        kPositions;

inline const std::string kCoalesce = R"(Sorts a sparse gradient's rows, and sums the repeated ones.

indices: Each row's index.
values: The rows.
limit: The variable's number of rows. Every index must be below it.
used: How many of the rows count. The rest are padding.
position: The gradient's place in its list, which errors quote.
sorted: The indices in order.
sums: For each index, its rows' sum and then zeros.)";

}  // namespace fusedopt::docs

#endif  // FUSEDOPT_TF_OPS_OPS_DOCS_H_
