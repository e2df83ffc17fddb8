// The definitions of the optimizer ops. docs/ops.md describes their inputs and attrs.
//
// SavedModels hold these signatures. Once released, an op gains only attrs that have defaults and
// allowed values; a new input needs a new op name. The names are in a namespace because TensorFlow
// silently ignores a second op called ApplyAdam.
#include <vector>

#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tf_ops/core/catalog.h"
#include "tf_ops/core/positions.h"
#include "tf_ops/ops/docs.h"

namespace fusedopt {
namespace {

using ::tensorflow::shape_inference::InferenceContext;
using ::tensorflow::shape_inference::ShapeHandle;

// Where tensor `i` stands in the caller's whole list.
int64_t CallersPosition(InferenceContext* c, int i) {
  std::vector<int64_t> positions;
  c->GetAttr("positions", &positions).IgnoreError();
  return PositionOf(i, SpanOf(positions));
}

// Unlike Merge, it leaves no claim that the two are equal, by which the graph optimizer would drop
// a caller's own check that they are.
bool MayBeEqual(InferenceContext* c, ShapeHandle a, ShapeHandle b) {
  if (!c->RankKnown(a) || !c->RankKnown(b)) return true;
  for (int d = 0; d < c->Rank(a) && d < c->Rank(b); ++d) {
    const int64_t x = c->Value(c->Dim(a, d)), y = c->Value(c->Dim(b, d));
    if (x >= 0 && y >= 0 && x != y) return false;
  }
  return c->Rank(a) == c->Rank(b);
}

// Refuses, while the graph is built, what known shapes already show to be wrong.
template <const StepOp& kOp>
absl::Status CheckShapes(InferenceContext* c) {
  std::vector<ShapeHandle> grads, indices;
  TF_RETURN_IF_ERROR(c->input("indices", &indices));
  TF_RETURN_IF_ERROR(c->input("grad", &grads));
  // Every op starts with var and its required slots, N handles each.
  const int n = grads.size();
  for (int input = 0; input < n * (1 + kOp.signature->required_slots); ++input) {
    const auto* held = c->input_handle_shapes_and_types(input);
    if (held == nullptr || held->empty()) continue;
    const ShapeHandle shape = held->front().shape;
    const int list = input / n, i = input % n;
    if (i < static_cast<int>(indices.size()) && c->Rank(indices[i]) != 0) continue;
    if (!MayBeEqual(c, shape, grads[i])) {
      const int64_t at = CallersPosition(c, i);
      return absl::InvalidArgumentError(
          absl::StrCat(kOp.name, ": grad[", at, "] has shape ", c->DebugString(grads[i]), ", but ",
                       list == 0 ? "var" : kOp.signature->slots[list - 1], "[", at, "] has shape ",
                       c->DebugString(shape), "."));
    }
  }
  for (const Hyperparameter& spec : kOp.signature->hyperparameters) {
    std::vector<ShapeHandle> given;
    if (spec.name == nullptr || !c->input(spec.name, &given).ok()) continue;
    if (!given.empty() && c->Rank(given[0]) > 1) {
      return absl::InvalidArgumentError(absl::StrCat(kOp.name, ": ", spec.name, " has shape ",
                                                     c->DebugString(given[0]),
                                                     ", but must have shape [] or [", n, "]."));
    }
  }
  c->set_output(0, c->Scalar());
  return absl::OkStatus();
}

absl::Status LarsShapes(InferenceContext* c) {
  const int n = c->num_outputs();
  for (int i = 0; i < n; ++i) {
    ShapeHandle weight = c->input(i), grad = c->input(n + i), merged;
    if (!c->Merge(weight, grad, &merged).ok()) {
      const int64_t at = CallersPosition(c, i);
      return absl::InvalidArgumentError(absl::StrCat("LARS: grads[", at, "] has shape ",
                                                     c->DebugString(grad), ", but weights[", at,
                                                     "] has shape ", c->DebugString(weight), "."));
    }
    c->set_output(i, merged);
  }
  return absl::OkStatus();
}

// The last inputs, the output and the attrs that every optimizer op has.
#define FUSEDOPT_STEP_OP(op)                                     \
  Input("grad_scale: num_grad_scale * double")                   \
      .Input("clip_factor: num_clip_factor * double")            \
      .Input("clip_value: num_clip_value * double")              \
      .Input("ema_momentum: num_ema_momentum * double")          \
      .Input("seed: num_seed * double")                          \
      .Input("found_inf: num_found_inf * bool")                  \
      .Output("applied: bool")                                   \
      .Attr("N: int >= 0")                                       \
      .Attr("num_average: int >= 0")                             \
      .Attr("num_remainder: int >= 0")                           \
      .Attr("num_indices: int >= 0")                             \
      .Attr("num_seed: int >= 0")                                \
      .Attr("num_grad_scale: int >= 0")                          \
      .Attr("num_clip_factor: int >= 0")                         \
      .Attr("num_clip_value: int >= 0")                          \
      .Attr("num_ema_momentum: int >= 0")                        \
      .Attr("num_found_inf: int >= 0")                           \
      .Attr("T: {float, double, half, bfloat16} = DT_FLOAT")     \
      .Attr("Tslot: {float, double, half, bfloat16} = DT_FLOAT") \
      .Attr("check_only: bool = false")                          \
      .Attr("positions: list(int) = []")                         \
      .Doc(docs::op)                                             \
      .SetIsStateful()                                           \
      .SetShapeFn(CheckShapes<op>)

REGISTER_OP("Fusedopt>FusedAdamW")
    .Input("var: N * resource")
    .Input("m: N * resource")
    .Input("v: N * resource")
    .Input("vhat: num_vhat * resource")
    .Input("average: num_average * resource")
    .Input("remainder: num_remainder * resource")
    .Input("grad: N * T")
    .Input("indices: num_indices * int64")
    .Input("step: Tstep")
    .Input("lr: double")
    .Input("beta1: double")
    .Input("beta2: double")
    .Input("epsilon: double")
    .Input("weight_decay: double")
    .Attr("num_vhat: int >= 0")
    .Attr("Tstep: {int64, double} = DT_INT64")
    .Attr("maximize: bool = false")
    .Attr("lazy: bool = false")
    .Attr("use_nesterov: bool = false")
    .Attr("epsilon_mode: {'keras', 'torch'} = 'torch'")
    .FUSEDOPT_STEP_OP(kFusedAdamW);

REGISTER_OP("Fusedopt>ApplyAdam")
    .Input("var: N * resource")
    .Input("m: N * resource")
    .Input("v: N * resource")
    .Input("vhat: num_vhat * resource")
    .Input("average: num_average * resource")
    .Input("remainder: num_remainder * resource")
    .Input("grad: N * T")
    .Input("indices: num_indices * int64")
    .Input("step: num_step * Tstep")
    .Input("beta1_power: num_powers * double")
    .Input("beta2_power: num_powers * double")
    .Input("lr: double")
    .Input("beta1: double")
    .Input("beta2: double")
    .Input("epsilon: double")
    .Input("weight_decay: double")
    .Attr("num_vhat: int >= 0")
    .Attr("num_step: int >= 0")
    .Attr("Tstep: {int64, double} = DT_INT64")
    .Attr("num_powers: int >= 0")
    .Attr("maximize: bool = false")
    .Attr("lazy: bool = false")
    .Attr("use_nesterov: bool = false")
    .Attr("epsilon_mode: {'keras', 'torch'} = 'keras'")
    .FUSEDOPT_STEP_OP(kApplyAdam);

REGISTER_OP("Fusedopt>ApplyLars")
    .Input("var: N * resource")
    .Input("accum: N * resource")
    .Input("average: num_average * resource")
    .Input("remainder: num_remainder * resource")
    .Input("grad: N * T")
    .Input("indices: num_indices * int64")
    .Input("step: num_step * Tstep")
    .Input("lr: double")
    .Input("momentum: double")
    .Input("weight_decay: double")
    .Input("trust_coefficient: double")
    .Input("epsilon: double")
    .Input("adapt: bool")
    .Attr("use_nesterov: bool = false")
    .Attr("num_step: int >= 0")
    .Attr("Tstep: {int64, double} = DT_INT64")
    .Attr("clip_trust: bool = false")
    // Not "variant", which is the name of a dtype.
    .Attr("lars_variant: {'paper', 'optax', 'timm'} = 'paper'")
    .FUSEDOPT_STEP_OP(kApplyLars);

REGISTER_OP("Fusedopt>LARS")
    .Input("weights: N * T")
    .Input("grads: N * T")
    .Input("weight_decay: double")
    .Input("trust_coefficient: double")
    .Input("epsilon: double")
    .Output("output: N * T")
    .Attr("N: int >= 0")
    .Attr("T: {float, double, half, bfloat16} = DT_FLOAT")
    .Attr("positions: list(int) = []")
    .Doc(docs::kLars)
    .SetShapeFn(LarsShapes);

}  // namespace
}  // namespace fusedopt
