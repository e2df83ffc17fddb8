// Norms that reach every path of both engines.
#ifndef FUSEDOPT_TF_OPS_TESTING_NORM_CASES_H_
#define FUSEDOPT_TF_OPS_TESTING_NORM_CASES_H_

#include <cstdint>
#include <vector>

#include "tf_ops/core/norms/norms.h"

namespace fusedopt::testing {

// Those that need no `pow`, and so have the same bits everywhere.
inline constexpr double kExactOrders[] = {0, 1, 2, kInfinity, -kInfinity};

struct NormCase {
  std::vector<int64_t> shape;
  std::vector<bool> reduced;

  int64_t Size(bool of_result) const {
    int64_t size = 1;
    for (size_t d = 0; d < shape.size(); ++d) size *= of_result && reduced[d] ? 1 : shape[d];
    return size;
  }
};

inline const std::vector<NormCase> kNormCases = {
    {{}, {}},
    {{0, 3}, {true, false}},
    {{31}, {true}},
    {{32}, {true}},
    {{kRowChunk + 1}, {true}},
    {{33 * kRowChunk - 3}, {true}},
    {{9, 545}, {false, true}},
    {{3, 2 * kRowChunk + 7}, {false, true}},
    {{1100, 3}, {false, true}},
    {{1, 1031}, {true, false}},
    {{5, 2051}, {true, false}},
    {{2, 2 * kColumnChunk + 1, 19}, {false, true, false}},
    {{3, 4, 35, 2, 5}, {true, false, true, false, true}},
};

// Every case in one job. `x` and `results` have a flat tensor for each.
inline Norms AllNorms(const double* order, Span<Buffer> x, Span<Buffer> results) {
  Norms norms(order);
  for (int64_t i = 0; i < x.size; ++i) {
    const Buffer shaped = {x[i].data, x[i].dtype, SpanOf(kNormCases[i].shape), x[i].size};
    norms.Add(shaped, kNormCases[i].reduced, results[i].data, results[i].dtype);
  }
  return norms;
}

inline std::vector<int64_t> NormSizes(bool of_results) {
  std::vector<int64_t> sizes;
  for (const NormCase& one : kNormCases) sizes.push_back(one.Size(of_results));
  return sizes;
}

}  // namespace fusedopt::testing

#endif  // FUSEDOPT_TF_OPS_TESTING_NORM_CASES_H_
