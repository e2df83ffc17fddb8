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

// Each thread takes one access's worth of neighbouring lanes down one strip.
template <typename T>
inline constexpr int kReduceThreads = kStripsPerTile * kStripLanes / kWidth<T>;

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

template <int kCount, int kStreams, typename T, typename Reducer, typename Terms>
__device__ void AddRows(const Reducer& reducer, const T* const (&streams)[kStreams], int size,
                        int top, Terms terms, PartialOf<Reducer> (&partials)[kCount][kWidth<T>]) {
  Pack<T, kWidth<T>> packs[kStreams];
  const auto add = [&] {
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) {
      RealOf<T> in[kStreams], out[kCount];
      for (int k = 0; k < kStreams; ++k) in[k] = packs[k].Get(i);
      terms(in, out);
      for (int k = 0; k < kCount; ++k) partials[k][i] = Add(reducer, partials[k][i], out[k]);
    }
  };
  bool aligned = true;
  for (const T* stream : streams) aligned &= IsAligned(stream);
  // This thread's rows with an element in the tile, and those that are a whole access.
  const int rows = min(kStripRows, (size - top + kStripLanes - 1) / kStripLanes);
  const int whole = aligned ? min(rows, (size - top + kStripLanes - kWidth<T>) / kStripLanes) : 0;
  int row = 0;
#pragma unroll 4
  for (; row < whole; ++row) {
    for (int k = 0; k < kStreams; ++k) packs[k].Load(streams[k], top + row * kStripLanes);
    add();
  }
  const T neutral = Round<T>(reducer.neutral);
#pragma unroll 1
  for (; row < rows; ++row) {
#pragma unroll
    for (int i = 0; i < kWidth<T>; ++i) {
      const int at = top + row * kStripLanes + i;
      for (int k = 0; k < kStreams; ++k)
        packs[k].elements[i] = at < size ? streams[k][at] : neutral;
    }
    add();
  }
}

// Reduces kCount terms over `size` elements. `terms(in, out)` makes them from an element of each
// stream. For each term `k`, one thread calls `finish(k, partial)`.
template <int kCount, int kStreams, typename T, typename Reducer, typename Terms, typename Finish>
__device__ void Reduce(const Reducer& reducer, const T* const (&streams)[kStreams], int size,
                       Terms terms, Finish finish) {
  using Partial = PartialOf<Reducer>;
  const int strip = threadIdx.x * kWidth<T> / kStripLanes;
  const int lane = threadIdx.x * kWidth<T> % kStripLanes;
  Partial partials[kCount][kWidth<T>];
  for (auto& term : partials) {
    for (Partial& partial : term) partial = Nothing<double>(reducer);
  }
  AddRows(reducer, streams, size, strip * kStripSize + lane, terms, partials);

  // The spare lane puts each row in other banks than the last.
  constexpr int kFolds = kCount * kStripsPerTile;
  __shared__ Partial lanes[kFolds][kStripLanes + 1];
  for (int k = 0; k < kCount; ++k) {
    for (int i = 0; i < kWidth<T>; ++i)
      lanes[k * kStripsPerTile + strip][lane + i] = partials[k][i];
  }
  __syncthreads();

  static_assert(kFolds <= kWarpSize && kReduceThreads<T> % kWarpSize == 0);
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
