// One call of an op, described without TensorFlow. A Step owns nothing that it points to.
#ifndef FUSEDOPT_TF_OPS_CORE_STEP_H_
#define FUSEDOPT_TF_OPS_CORE_STEP_H_

#include <cstdint>

#include "tf_ops/core/catalog.h"
#include "tf_ops/core/formats.h"
#include "tf_ops/core/rule.h"

namespace fusedopt {

template <typename T>
struct Span {
  const T* data = nullptr;
  int64_t size = 0;

  const T& operator[](int64_t i) const { return data[i]; }
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  bool empty() const { return size == 0; }
};

// A dense row-major tensor.
struct Buffer {
  void* data;
  DType dtype;
  Span<int64_t> shape;
  int64_t size;  // In elements.
};

// The value for tensor `i` of a scalar input, which has one element or one per tensor.
inline double ValueAt(const Buffer& input, int64_t i) {
  if (input.size == 1) i = 0;
  if (input.dtype == DType::kBool) return static_cast<const bool*>(input.data)[i];
  if (input.dtype == DType::kInt64) return static_cast<const int64_t*>(input.data)[i];
  return static_cast<const double*>(input.data)[i];
}

// Arrays follow the op's Signature. Each scalar input is a list, empty when it is not given.
struct Step {
  const Op* op = nullptr;
  Format format = {};
  int options[kMaxOptions] = {};
  Span<Buffer> var, grad, slots[kMaxSlots];
  Span<Buffer> hyperparameters[kMaxHyperparameters], grad_scale, found_inf;
  // If the caller split a longer list, where each tensor stood in it. Errors quote these.
  Span<int64_t> positions;

  int64_t Position(int64_t i) const { return i < positions.size ? positions[i] : i; }

  bool Skipped() const { return !found_inf.empty() && ValueAt(found_inf[0], 0) != 0; }

  Scalars ScalarsOf(int64_t i) const {
    Scalars s = {};
    for (int k = 0; k < kMaxHyperparameters; ++k) {
      if (!hyperparameters[k].empty()) s.hyperparameters[k] = ValueAt(hyperparameters[k][0], i);
    }
    for (int k = 0; k < kMaxOptions; ++k) s.options[k] = options[k];
    for (int k = 0; k < kMaxSlots; ++k) s.has_slot[k] = !slots[k].empty();
    s.flavor = op->flavor;
    s.grad_scale = grad_scale.empty() ? 1 : ValueAt(grad_scale[0], i);
    return s;
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_STEP_H_
