// Random host tensors, for the engines' tests.
#ifndef FUSEDOPT_TF_OPS_TESTING_RANDOM_TENSORS_H_
#define FUSEDOPT_TF_OPS_TESTING_RANDOM_TENSORS_H_

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <random>
#include <vector>

#include "tf_ops/core/buffer.h"

namespace fusedopt::testing {

// Tensors have magnitudes below 2, with some zeros and denormals. Each is misaligned, and lies
// between margins.
class RandomTensors {
 public:
  explicit RandomTensors(int seed) : random_(seed) {}
  RandomTensors(const RandomTensors&) = delete;

  Span<Buffer> List(DType dtype, const std::vector<int64_t>& sizes, bool is_signed = true);

  // An 8-bit slot for each of these tensors.
  Span<Buffer> ListInBlocks(const std::vector<int64_t>& sizes, bool is_signed);

  // A vector.
  Buffer Integers(std::vector<int64_t> values);

  // The same tensors as matrices, of so many columns.
  Span<Buffer> AsRows(Span<Buffer> list, int64_t width);

  Span<int64_t> Shape(std::vector<int64_t> sizes) {
    return SpanOf(integers_.emplace_back(std::move(sizes)));
  }

  Span<Buffer> Keep(std::vector<Buffer> list) {
    return SpanOf(lists_.emplace_back(std::move(list)));
  }

  int64_t Below(int64_t limit) { return random_() % limit; }

  // A list of one float64 scalar.
  Span<Buffer> Scalar(double value);

  // A list of one float64 vector, from 10 to 999 times `scale`.
  Span<Buffer> Scalars(int64_t count, double scale);

 private:
  std::mt19937_64 random_;
  std::deque<std::vector<uint8_t>> memory_;
  std::deque<std::vector<double>> values_;
  std::deque<std::vector<int64_t>> integers_;
  std::deque<std::vector<Buffer>> lists_;
};

// Of the elements of lists that RandomTensors made. It also checks their margins.
uint64_t Digest(std::initializer_list<Span<Buffer>> lists);

}  // namespace fusedopt::testing

#endif  // FUSEDOPT_TF_OPS_TESTING_RANDOM_TENSORS_H_
