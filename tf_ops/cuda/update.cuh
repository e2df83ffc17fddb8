// The kernel that applies a rule: one block for each tile.
#ifndef FUSEDOPT_TF_OPS_CUDA_UPDATE_CUH_
#define FUSEDOPT_TF_OPS_CUDA_UPDATE_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "tf_ops/cuda/blocks.cuh"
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
  const Slots slots{format.Decoded().slot};
  if (!plan.update) return;
  const Tile& whole = batch.entries[entry].whole;
  const Rows& rows = batch.entries[entry].rows;
  const int64_t number = blockIdx.x - batch.first_block[entry];
  Tile tile = whole;
  if (plan.formula.only_accumulates && rows.width) {
    // The host cannot know of this when it counts the blocks, so however many share the gradient.
    const int64_t blocks = batch.first_block[entry + 1] - batch.first_block[entry];
    for (int64_t i = number * kUpdateThreads + threadIdx.x; i < rows.count * rows.width;
         i += blocks * kUpdateThreads) {
      const int64_t index = rows.PlaceOf(i, whole.end);
      tile.grad_origin = index - i;
      if (index >= 0) plan.formula.Accumulate(weights, tile, Cursor<1>{index});
    }
    return;
  }

  const bool by_rows = !Formula::kHasNorms && lazy && rows.width;
  if (by_rows) {
    tile.end = rows.count * rows.width;
    tile = tile.Piece(number, kTileSize);
  } else {
    tile = TileOf<Weights, kUpdateThreads>(batch, entry, format);
  }
  const int size = tile.end - tile.begin;
  const auto place = [&](int i) {
    return by_rows ? rows.PlaceOf(tile.begin + i, whole.end) : tile.begin + i;
  };
  const bool decodes = kMayBeDecoded<Slots> && format.HasBlocks() && !plan.formula.only_accumulates;
  if (decodes) {
    DecodeTile<Formula, kUpdateThreads>(whole, size, place);
    UseDecoded(tile, tile.begin);
  }

  constexpr int kCount = kLanes<Weights, Slots>;
  typename Formula::Factors factors;
  const int packed = IsAligned(tile) && !by_rows ? size - size % kCount : 0;
#pragma unroll 1
  for (int i = threadIdx.x * kCount; i < packed; i += kUpdateThreads * kCount) {
    plan.formula.Update(weights, slots, tile, factors, Cursor<kCount>{tile.begin + i});
  }
#pragma unroll 1
  for (int i = packed + threadIdx.x; i < size; i += kUpdateThreads) {
    const int64_t index = place(i);
    if (index < 0) continue;
    if (by_rows) tile.grad_origin = index - (tile.begin + i);
    if (decodes) UseDecoded(tile, index - i);
    plan.formula.Update(weights, slots, tile, factors, Cursor<1>{index});
  }
  if (decodes) EncodeTile<kUpdateThreads>(plan.formula, whole, size, place);
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_UPDATE_CUH_
