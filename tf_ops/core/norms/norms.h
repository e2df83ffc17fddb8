// Norms over any axes of any number of tensors, as a sequence of passes.
//
// The norm of norms is a norm. So a pass only takes the norms of short chunks, each independent of
// the others, and later passes take the norms of those, in double, until one is left.
#ifndef FUSEDOPT_TF_OPS_CORE_NORMS_NORMS_H_
#define FUSEDOPT_TF_OPS_CORE_NORMS_NORMS_H_

#include <cstdint>
#include <vector>

#include "tf_ops/core/buffer.h"
#include "tf_ops/core/step/tiling.h"

namespace fusedopt {

// Chunks of neighbouring elements are reduced in the order of tiling.h. Other chunks are columns,
// which are reduced from the top down.
inline constexpr int kRowChunk = 8 * kStripSize;
inline constexpr int kColumnChunk = 128;

// From [outer, length, inner] to [outer, Chunks(), inner], which is not empty.
struct Pass {
  const void* from;
  void* to;
  DType from_dtype, to_dtype;
  int64_t outer, length, inner;

  FUSEDOPT_INLINE bool ByRows() const { return inner == 1 && length >= kStripLanes; }
  FUSEDOPT_INLINE int ChunkSize() const { return ByRows() ? kRowChunk : kColumnChunk; }
  FUSEDOPT_INLINE int64_t Chunks() const { return length ? TileCount(length, ChunkSize()) : 1; }
  FUSEDOPT_INLINE int64_t Outputs() const { return outer * Chunks() * inner; }

  FUSEDOPT_INLINE int ChunkLength(int64_t chunk) const {
    const int64_t left = length - chunk * ChunkSize();
    return left < ChunkSize() ? left : ChunkSize();
  }
};

// Counts of non-zero elements are added up, not counted again.
FUSEDOPT_INLINE double OrderAt(int stage, double order) {
  return stage > 0 && order == 0 ? 1 : order;
}

class Norms {
 public:
  // `order` is where the tensors are.
  explicit Norms(const double* order) : order_(order) {}

  // Has the norms of `x` over the axes marked in `reduced` written to `to`.
  void Add(const Buffer& x, const std::vector<bool>& reduced, void* to, DType to_dtype);

  const double* order() const { return order_; }
  int64_t ScratchBytes() const { return scratch_size_ * sizeof(double); }
  int StageCount() const { return stages_.size(); }

  // The passes of one stage are independent, and read what the stage before wrote.
  template <typename Use>
  void ForEachPass(int stage, void* scratch, Use use) const {
    for (auto [pass, from, to] : stages_[stage]) {
      if (from >= 0) pass.from = static_cast<double*>(scratch) + from;
      if (to >= 0) pass.to = static_cast<double*>(scratch) + to;
      use(pass);
    }
  }

 private:
  struct Planned {
    Pass pass;
    int64_t from, to;  // Places in scratch memory, or -1 for the pass's own pointer.
  };

  const double* order_;
  std::vector<std::vector<Planned>> stages_;
  int64_t scratch_size_ = 0;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_NORMS_NORMS_H_
