// Tensors, described without TensorFlow. None of these types owns what it points to.
#ifndef FUSEDOPT_TF_OPS_CORE_BUFFER_H_
#define FUSEDOPT_TF_OPS_CORE_BUFFER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tf_ops/core/formats.h"
#include "tf_ops/core/span.h"

namespace fusedopt {

template <typename T>
Span<T> SpanOf(const std::vector<T>& values) {
  return {values.data(), static_cast<int64_t>(values.size())};
}

// A dense row-major tensor.
struct Buffer {
  void* data;
  DType dtype;
  Span<int64_t> shape;
  int64_t size;  // In elements.

  int64_t Bytes() const { return size * BytesOf(dtype); }
};

// Where buffers are.
enum class Memory { kHost, kDevice };

// Why a call was refused or failed, if it was.
using Fault = std::optional<std::string>;

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_BUFFER_H_
