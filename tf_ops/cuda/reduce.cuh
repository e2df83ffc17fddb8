// Has one block reduce a tile, in the order that core/step/tiling.h lays down.
#ifndef FUSEDOPT_TF_OPS_CUDA_REDUCE_CUH_
#define FUSEDOPT_TF_OPS_CUDA_REDUCE_CUH_

#include <cuda_runtime.h>

#include "tf_ops/core/norms/reducers.h"
#include "tf_ops/core/step/tiling.h"
#include "tf_ops/cuda/batch.cuh"
#include "tf_ops/cuda/packs.cuh"

namespace fusedopt::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kStripsPerTile = kTileSize / kStripSize;

// Each thread takes kLanes neighbouring lanes down one strip.
template <int kLanes>
inline constexpr int kReduceThreads = kStripsPerTile * kStripLanes / kLanes;

template <typename Reducer, typename Partial, typename Real>
__device__ Partial Add(const Reducer& reducer, Partial partial, Real x) {
  return reducer.Merge(partial, reducer.Of(double{x}));
}

// A float32's square is exact in double, so fusing changes no bit and saves a slow instruction.
__device__ inline double Add(const Squares&, double sum, float x) {
  return fma(double{x}, double{x}, sum);
}

__device__ inline double ShuffleDown(double x, int gap) { return __shfl_down_sync(~0u, x, gap); }
__device__ inline Scaled<double> ShuffleDown(Scaled<double> x, int gap) {
  return {ShuffleDown(x.scale, gap), ShuffleDown(x.sum, gap)};
}

// One thread's lanes, from element `top` down.
template <typename Real, int kCount, int kLanes, typename Reducer, typename Terms>
__device__ void AddRows(const Reducer& reducer, int64_t top, int left, bool aligned, Terms terms,
                        PartialOf<Reducer> (&partials)[kCount][kLanes]) {
  // Its rows with an element in the tile, and those that are a whole access.
  const int rows = min(kStripRows, (left + kStripLanes - 1) / kStripLanes);
  const int whole = aligned ? min(rows, (left + kStripLanes - kLanes) / kStripLanes) : 0;
  int row = 0;
#pragma unroll(kCount == 1 ? 4 : 2)
  for (; row < whole; ++row) {
    Bundle<Real, Real, kLanes> out[kCount];
    terms(Cursor<kLanes>{top + row * kStripLanes}, out);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      for (int k = 0; k < kCount; ++k) partials[k][i] = Add(reducer, partials[k][i], out[k].of[i]);
    }
  }
#pragma unroll 1
  for (int n = row * kLanes; n < rows * kLanes; ++n) {
    const int lane = n % kLanes, at = n / kLanes * kStripLanes + lane;
    if (at >= left) break;
    Bundle<Real, Real, 1> out[kCount];
    terms(Cursor<1>{top + at}, out);
    // An index that varies would move the partial results out of registers.
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      for (int k = 0; k < kCount; ++k) {
        const auto sum = Add(reducer, partials[k][i], out[k].of[0]);
        partials[k][i] = i == lane ? sum : partials[k][i];
      }
    }
  }
}

// Reduces kCount terms over `size` elements from `begin`. `terms(cursor, out)` makes a Bundle of
// each. For each term `k`, one thread calls `finish(k, partial)`.
template <typename Real, int kCount, int kLanes, typename Reducer, typename Terms, typename Finish>
__device__ void Reduce(const Reducer& reducer, int64_t begin, int size, bool aligned, Terms terms,
                       Finish finish) {
  using Partial = PartialOf<Reducer>;
  const int strip = threadIdx.x * kLanes / kStripLanes, lane = threadIdx.x * kLanes % kStripLanes;
  Partial partials[kCount][kLanes];
  for (auto& term : partials) {
    for (Partial& partial : term) partial = Nothing<double>(reducer);
  }
  const int top = strip * kStripSize + lane;
  AddRows<Real>(reducer, begin + top, size - top, aligned, terms, partials);

  // The spare lane puts each row in other banks than the last.
  constexpr int kFolds = kCount * kStripsPerTile;
  __shared__ Partial lanes[kFolds][kStripLanes + 1];
  for (int k = 0; k < kCount; ++k) {
    for (int i = 0; i < kLanes; ++i) lanes[k * kStripsPerTile + strip][lane + i] = partials[k][i];
  }
  __syncthreads();

  static_assert(kFolds <= kWarpSize && kReduceThreads<kLanes> % kWarpSize == 0);
  if (threadIdx.x >= kWarpSize) return;
  Partial partial = FoldInHalves<kStripLanes>(reducer, lanes[threadIdx.x % kFolds]);
  for (int gap = 1; gap < kStripsPerTile; gap *= 2) {
    partial = reducer.Merge(partial, ShuffleDown(partial, gap));
  }
  if (threadIdx.x < kFolds && threadIdx.x % kStripsPerTile == 0) {
    finish(threadIdx.x / kStripsPerTile, partial);
  }
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_REDUCE_CUH_
