// One application of a rule to a list of tensors. A Step owns nothing that it points to.
#ifndef FUSEDOPT_TF_OPS_CORE_STEP_H_
#define FUSEDOPT_TF_OPS_CORE_STEP_H_

#include <algorithm>
#include <cstdint>

#include "tf_ops/core/buffer.h"
#include "tf_ops/core/catalog.h"
#include "tf_ops/core/formats.h"
#include "tf_ops/core/positions.h"
#include "tf_ops/core/rule.h"
#include "tf_ops/core/scalar_inputs.h"
#include "tf_ops/core/sparse.h"
#include "tf_ops/core/tiling.h"

namespace fusedopt {

// Arrays follow the op's Signature. Each scalar input is a list, empty when it is not given.
struct Step {
  const StepOp* op = nullptr;
  Format format = {};
  int options[kMaxOptions] = {};
  Span<Buffer> var, slots[kMaxSlots], average, remainder, grad;
  // None, or for each gradient the vector that makes it sparse, or a scalar if it is dense.
  Span<Buffer> indices;
  bool lazy = false;  // Whether the rows that a sparse gradient lacks are left alone.
  Span<Buffer> hyperparameters[kMaxHyperparameters], extras[kExtraCount], found_inf;
  // If the caller split a longer list, where each tensor stood in it. Errors quote these, and
  // scalar inputs then hold that whole list's values.
  Span<int64_t> positions;
  bool* applied = nullptr;  // If not null, it is set to whether the step was taken.

  // All the lists, in the order of an op's inputs.
  static constexpr int kAverageList = 1 + kMaxSlots, kGradList = kAverageList + 2;
  static constexpr int kFirstScalar = kGradList + 2,
                       kFirstExtra = kFirstScalar + kMaxHyperparameters;
  static constexpr int kListCount = kFirstExtra + kExtraCount + 1;

  Span<Buffer>& List(int k) {
    Span<Buffer>* const others[] = {&average, &remainder, &grad, &indices};
    if (k < kAverageList) return k == 0 ? var : slots[k - 1];
    if (k < kFirstScalar) return *others[k - kAverageList];
    if (k < kFirstExtra) return hyperparameters[k - kFirstScalar];
    return k < kListCount - 1 ? extras[k - kFirstExtra] : found_inf;
  }

  // Null for a list that is not one of the rule's inputs.
  const char* ListName(int k) const {
    const Signature& signature = *op->signature;
    const char* const others[] = {"average", "remainder", "grad", "indices"};
    if (k >= kFirstScalar && k < kFirstExtra)
      return signature.hyperparameters[k - kFirstScalar].name;
    if (signature.stateless) return k == 0 ? "weights" : k == kGradList ? "grads" : nullptr;
    if (k < kAverageList) return k == 0 ? "var" : signature.slots[k - 1];
    if (k < kFirstScalar) return others[k - kAverageList];
    return k < kListCount - 1 ? kExtras[k - kFirstExtra].name : "found_inf";
  }

  bool IsSparse(int64_t i) const { return i < indices.size && !indices[i].shape.empty(); }

  Rows RowsOf(int64_t i) const {
    if (!IsSparse(i) || var[i].size == 0) return {};
    return {static_cast<int64_t*>(indices[i].data), indices[i].size, var[i].size / var[i].shape[0]};
  }

  int64_t Position(int64_t i) const { return PositionOf(i, positions); }

  int PairingIndex() const { return op->rule * kFormatCount + IndexOf(format); }

  Tile Whole(int64_t i) const {
    Tile tile = {var[i].data, grad[i].data, {}, nullptr, nullptr, 0, var[i].size, 0};
    if (!remainder.empty()) tile.remainder = remainder[i].data;
    if (!average.empty()) tile.average = average[i].data;
    for (int k = 0; k < kMaxSlots; ++k) {
      if (!slots[k].empty()) tile.slots[k] = slots[k][i].data;
    }
    return tile;
  }

  ScalarInputs Inputs() const {
    ScalarInputs inputs = {};
    inputs.count = 1;
    const auto take = [&](Span<Buffer> list, Hyperparameter spec,
                          double absent = 0) -> ScalarInput {
      if (list.empty()) return {nullptr, {}, 0, spec.range, absent, spec.name};
      inputs.count = std::max(inputs.count, list[0].size);
      return {list[0].data, list[0].dtype, list[0].size, spec.range, absent, spec.name};
    };
    for (int k = 0; k < kMaxHyperparameters; ++k) {
      inputs.hyperparameters[k] = take(hyperparameters[k], op->signature->hyperparameters[k]);
    }
    for (int k = 0; k < kExtraCount; ++k)
      inputs.extras[k] = take(extras[k], kExtras[k], kAbsentExtras[k]);
    inputs.found_inf = take(found_inf, {});
    for (int k = 0; k < kMaxOptions; ++k) inputs.options[k] = options[k];
    for (int k = 0; k < kMaxSlots; ++k) inputs.has_slot[k] = !slots[k].empty();
    inputs.flavor = op->flavor;
    return inputs;
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_STEP_H_
