// How a tensor is cut into pieces of work, and the order in which a reducer takes its elements.
//
// The order is part of the result, so it depends on no engine, thread count or tile size:
//   1. A tensor is a run of strips, each kStripRows rows of kStripLanes elements, padded with the
//      reducer's neutral element.
//   2. Each lane of a strip is reduced in double, from the top row down. The lanes are then folded
//      in halves, which takes a CPU few vector instructions.
//   3. The strips are merged in pairs of neighbours until one is left.
// A row of float32 is one cache line on a GPU. A tile of 2^k strips is one branch of step 3's tree.
#ifndef FUSEDOPT_TF_OPS_CORE_STEP_TILING_H_
#define FUSEDOPT_TF_OPS_CORE_STEP_TILING_H_

#include <cstdint>

#include "tf_ops/core/arithmetic.h"
#include "tf_ops/core/step/descriptor.h"

namespace fusedopt {

inline constexpr int kStripLanes = 32;
inline constexpr int kStripRows = 16;
inline constexpr int kStripSize = kStripLanes * kStripRows;

FUSEDOPT_INLINE int64_t TileCount(int64_t elements, int64_t tile_size) {
  return (elements + tile_size - 1) / tile_size;
}

// For numbers that are not negative. Dividing in 32 bits is several times as fast.
FUSEDOPT_INLINE int64_t Quotient(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
}

// A tensor's last two axes: see matrices.h. The width is 0 unless its rule takes it by factors.
struct Matrices {
  int64_t height, width;
  double* scratch;
};

// Elements [begin, end) of one tensor. The pointers are to its element 0, but `grad` is to
// element `grad_origin`. Absent ones are null.
struct Tile {
  void* weight;
  const void* grad;
  void* slots[kMaxSlots];
  void* average;
  void* remainder;  // Of a bfloat16 weight: see codecs.h.
  void* accumulator;
  int64_t begin;
  int64_t end;
  int64_t grad_origin;
  Matrices matrices;

  FUSEDOPT_INLINE Tile Piece(int64_t index, int64_t size) const {
    Tile piece = *this;
    piece.begin += index * size;
    if (piece.begin + size < end) piece.end = piece.begin + size;
    return piece;
  }
};

// Step 2's fold of kCount lanes, or vectors of lanes. Element i meets element i + kCount / 2 first.
template <int kCount, int kGap = 1, typename Reducer, typename Partial>
FUSEDOPT_INLINE Partial FoldInHalves(const Reducer& reducer, const Partial* lanes) {
  if constexpr (kGap == kCount) {
    return lanes[0];
  } else {
    return reducer.Merge(FoldInHalves<kCount, 2 * kGap>(reducer, lanes),
                         FoldInHalves<kCount, 2 * kGap>(reducer, lanes + kGap));
  }
}

// Step 3, for at least one. It overwrites them.
template <typename Reducer, typename Partial>
FUSEDOPT_INLINE Partial MergeInPairs(const Reducer& reducer, Partial* all, int64_t count) {
  for (int64_t gap = 1; gap < count; gap *= 2) {
    for (int64_t i = 0; i + gap < count; i += 2 * gap) all[i] = reducer.Merge(all[i], all[i + gap]);
  }
  return all[0];
}

// What a rule's norms are made from.
struct SquareSums {
  double of[kNormCount];

  FUSEDOPT_INLINE SquareSums operator+(SquareSums other) const {
    for (int k = 0; k < kNormCount; ++k) other.of[k] += of[k];
    return other;
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_STEP_TILING_H_
