// A step's tensors in one launch.
#ifndef FUSEDOPT_TF_OPS_CUDA_STEP_BATCH_CUH_
#define FUSEDOPT_TF_OPS_CUDA_STEP_BATCH_CUH_

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "tf_ops/core/codecs/blocks.h"
#include "tf_ops/core/step/sparse.h"
#include "tf_ops/core/step/tiling.h"
#include "tf_ops/cuda/batch.cuh"
#include "tf_ops/cuda/packs.cuh"

#ifdef __CUDACC__
extern __shared__ uint4 dynamic_shared[];
#endif

namespace fusedopt::cuda {

struct StepEntry {
  Tile whole;
  Rows rows;
  int64_t position;  // Of its values in the scalar inputs.
};

using StepBatch = Batch<StepEntry>;

// The elements that a thread takes at once.
template <typename Weights, typename Slots>
inline constexpr int kLanes = kAccessBytes / std::min(Weights::kLeastBytes, Slots::kLeastBytes);

// Of a tile's 8-bit slots as floats, which come first in shared memory.
FUSEDOPT_INLINE int DecodedBytes(Format format) {
  return format.HasBlocks() ? kMaxSlotsInBlocks * kTileSize * sizeof(float) : 0;
}

// This block's. A sparse gradient's part of it is first written out in shared memory, by all of the
// block's kThreads. That starts `offset` bytes in.
template <typename T, int kThreads>
__device__ Tile TileOfElements(const StepBatch& batch, int entry, int offset) {
  Tile tile = batch.entries[entry].whole.Piece(blockIdx.x - batch.first_block[entry], kTileSize);
  const Rows& rows = batch.entries[entry].rows;
  if (rows.width == 0) return tile;
  const int64_t low = rows.Find(tile.begin / rows.width, 0, rows.count);
  const int64_t high = rows.Find((tile.end - 1) / rows.width + 1, low, rows.count);
  T* const dense = reinterpret_cast<T*>(dynamic_shared + offset / sizeof(uint4));
#pragma unroll 1
  for (int i = threadIdx.x; i < tile.end - tile.begin; i += kThreads) {
    T value = {};
    if (low < high) {
      const int64_t row = (tile.begin + i) / rows.width, at = rows.Find(row, low, high);
      if (at < high && rows.indices[at] == row) {
        value = static_cast<const T*>(tile.grad)[tile.begin + i + (at - row) * rows.width];
      }
    }
    dense[i] = value;
  }
  __syncthreads();
  tile.grad = dense;
  tile.grad_origin = tile.begin;
  return tile;
}

template <typename Weights, int kThreads>
__device__ Tile TileOf(const StepBatch& batch, int entry, Format format) {
  const bool is_narrow = std::is_same_v<Weights, AnyCodec> && format.weight != DType::kFloat32;
  const int offset = DecodedBytes(format);
  return is_narrow ? TileOfElements<uint16_t, kThreads>(batch, entry, offset)
                   : TileOfElements<typename Weights::Element, kThreads>(batch, entry, offset);
}

// Every tile of a tensor is aligned as its first is.
__device__ inline bool IsAligned(const Tile& tile) {
  bool all = IsAligned(tile.weight) & IsAligned(tile.grad) & IsAligned(tile.average) &
             IsAligned(tile.remainder) & IsAligned(tile.accumulator);
  for (const void* slot : tile.slots) all &= IsAligned(slot);
  return all;
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_STEP_BATCH_CUH_
