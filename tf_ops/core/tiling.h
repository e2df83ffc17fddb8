// How a tensor is cut into pieces of work, and the order in which its squares are added.
//
// The order is part of the result, so it depends on neither thread count nor instruction set:
// within a tile, element i is squared in double and added to lane i % kNormLanes; the lanes are
// folded in halves; the tiles' sums are added from first to last.
#ifndef FUSEDOPT_TF_OPS_CORE_TILING_H_
#define FUSEDOPT_TF_OPS_CORE_TILING_H_

#include <cstdint>

#include "tf_ops/core/arithmetic.h"
#include "tf_ops/core/rule.h"

namespace fusedopt {

inline constexpr int64_t kTileSize = 1 << 16;
inline constexpr int kNormLanes = 16;

constexpr int64_t TileCount(int64_t elements) { return (elements + kTileSize - 1) / kTileSize; }

// Elements [begin, end) of one tensor. The pointers are to its element 0; an absent slot is null.
struct Tile {
  void* weight;
  const void* grad;
  void* slots[kMaxSlots];
  int64_t begin;
  int64_t end;
};

struct SquareSums {
  double of[kNormCount];
};

FUSEDOPT_INLINE double FoldLanes(double (&lanes)[kNormLanes]) {
  for (int half = kNormLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_TILING_H_
