// The two kernels that take a rule's norms.
#ifndef FUSEDOPT_TF_OPS_CUDA_MEASURE_CUH_
#define FUSEDOPT_TF_OPS_CUDA_MEASURE_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "tf_ops/cuda/blocks.cuh"
#include "tf_ops/cuda/prepare.cuh"
#include "tf_ops/cuda/reduce.cuh"
#include "tf_ops/cuda/step_batch.cuh"

namespace fusedopt::cuda {

inline constexpr int kSumThreads = 128;

// One block for each tile. `plans` are by position.
// Without the bound of 1, ptxas spills to fit more blocks on a multiprocessor.
template <typename Formula, typename Weights, typename Slots, int kCount = kLanes<Weights, Slots>>
__global__ void __launch_bounds__(kReduceThreads<kCount>, 1)
    Measure(const __grid_constant__ StepBatch batch, const Plan<Formula>* plans, Format format,
            SquareSums* tile_sums) {
  const int entry = batch.EntryOf(blockIdx.x);
  const auto plan = plans[batch.entries[entry].position];
  if (!plan.measure) return;
  Tile tile = TileOf<Weights, kReduceThreads<kCount>>(batch, entry, format);
  if (Formula::template kIs<kMeasuresChange> && kMayBeDecoded<Slots> && format.HasBlocks()) {
    DecodeTile<Formula, kReduceThreads<kCount>>(batch.entries[entry].whole, tile.end - tile.begin,
                                                [&](int i) { return tile.begin + i; });
    UseDecoded(tile, tile.begin);
  }
  typename Formula::Factors factors;
  const auto terms = [&](auto at, auto* out) {
    plan.formula.Measure(Weights{format.weight}, Slots{format.Decoded().slot}, tile, factors, at,
                         out);
  };
  Reduce<RealOf<typename Weights::Element>, kNormCount, kCount>(
      Squares{}, tile.begin, tile.end - tile.begin, IsAligned(tile), terms,
      [&](int k, double sum) { tile_sums[blockIdx.x].of[k] = sum; });
}

// One block for each entry. Adds up its tiles, and makes its plan anew with the norms.
template <typename Formula>
__global__ void __launch_bounds__(kSumThreads, 1)
    PlanWithNorms(const __grid_constant__ StepBatch batch,
                  const __grid_constant__ ScalarInputs inputs, const Plan<Formula>* plans,
                  SquareSums* tile_sums, Plan<Formula>* entry_plans) {
  const int64_t position = batch.entries[blockIdx.x].position;
  Plan<Formula> plan = plans[position];
  SquareSums* const sums = tile_sums + batch.first_block[blockIdx.x];
  const int64_t count = batch.first_block[blockIdx.x + 1] - batch.first_block[blockIdx.x];
  // MergeInPairs, with each round shared among the threads.
  for (int64_t gap = 1; plan.measure && gap < count; gap *= 2) {
    for (int64_t i = 2 * gap * threadIdx.x; i + gap < count; i += 2 * gap * kSumThreads) {
      sums[i] = sums[i] + sums[i + gap];
    }
    __syncthreads();
  }
  if (threadIdx.x != 0) return;
  if (plan.measure) {
    Scalars scalars = inputs.At(position);
    scalars.SetNorms(sums[0], batch.entries[blockIdx.x].whole.end);
    plan.formula = Formula::For(scalars);
  }
  entry_plans[blockIdx.x] = plan;
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_MEASURE_CUH_
