// The kernel that applies a rule: one block for each tile.
#ifndef FUSEDOPT_TF_OPS_CUDA_UPDATE_CUH_
#define FUSEDOPT_TF_OPS_CUDA_UPDATE_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "tf_ops/cuda/packs.cuh"
#include "tf_ops/cuda/prepare.cuh"
#include "tf_ops/cuda/step_batch.cuh"

namespace fusedopt::cuda {

inline constexpr int kUpdateThreads = 256;

// `plans` are by entry if the rule takes norms, and otherwise by position. If the step is `lazy`, a
// sparse gradient's blocks are tiles of that gradient, and not of its variable.
template <typename Formula, typename Weights, typename Slots>
__global__ void __launch_bounds__(kUpdateThreads, 1)
    Update(const __grid_constant__ StepBatch batch, const Plan<Formula>* plans, Format format,
           bool lazy) {
  const int entry = batch.EntryOf(blockIdx.x);
  const auto plan = plans[Formula::kHasNorms ? entry : batch.entries[entry].position];
  const Weights weights{format.weight};
  const Slots slots{format.slot};
  if (!plan.update) return;
  const Rows& rows = batch.entries[entry].rows;
  const bool by_rows = !Formula::kHasNorms && lazy && rows.width;
  Tile tile = batch.entries[entry].whole;
  if (by_rows) {
    tile.end = rows.count * rows.width;
    tile = tile.Piece(blockIdx.x - batch.first_block[entry], kTileSize);
  } else {
    tile = TileOf<Weights, kUpdateThreads>(batch, entry, format);
  }
  constexpr int kCount = kLanes<Weights, Slots>;
  typename Formula::Factors factors;
  const int size = tile.end - tile.begin,
            packed = IsAligned(tile) && !by_rows ? size - size % kCount : 0;
#pragma unroll 1
  for (int i = threadIdx.x * kCount; i < packed; i += kUpdateThreads * kCount) {
    plan.formula.Update(weights, slots, tile, factors, Cursor<kCount>{tile.begin + i});
  }
#pragma unroll 1
  for (int i = packed + threadIdx.x; i < size; i += kUpdateThreads) {
    int64_t index = tile.begin + i;
    if (by_rows) {
      const int64_t at = index / rows.width;
      if (!rows.Counts(at, batch.entries[entry].whole.end)) continue;
      index += tile.grad_origin = (rows.indices[at] - at) * rows.width;
    }
    plan.formula.Update(weights, slots, tile, factors, Cursor<1>{index});
  }
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_UPDATE_CUH_
