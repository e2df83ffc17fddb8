// The kernels that move a factored rule's slots: see core/step/matrices.h. `plans` are by position.
#ifndef FUSEDOPT_TF_OPS_CUDA_MARGINS_CUH_
#define FUSEDOPT_TF_OPS_CUDA_MARGINS_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "tf_ops/core/step/matrices.h"
#include "tf_ops/cuda/prepare.cuh"
#include "tf_ops/cuda/reduce.cuh"
#include "tf_ops/cuda/step_batch.cuh"

namespace fusedopt::cuda {

inline constexpr int kMarginThreads = 128;

// A thread's number among those of its entry.
__device__ inline int64_t NumberIn(const StepBatch& batch, int entry) {
  return int64_t{blockIdx.x - batch.first_block[entry]} * kMarginThreads + threadIdx.x;
}

// One warp for each row.
template <typename Formula, typename Weights>
__global__ void __launch_bounds__(kMarginThreads, 1)
    MoveRows(const __grid_constant__ StepBatch batch, const Plan<Formula>* plans, Format format,
             bool lazy) {
  static_assert(kStripLanes == kWarpSize);
  const int entry = batch.EntryOf(blockIdx.x), lane = threadIdx.x % kWarpSize;
  const auto plan = plans[batch.entries[entry].position];
  const Margins margins = {batch.entries[entry].whole, batch.entries[entry].rows, lazy};
  const int64_t number = NumberIn(batch, entry) / kWarpSize;
  if (!plan.MovesSlots() || number >= margins.RowCount()) return;
  const Tile row = margins.Row(number);
  if (row.end == 0) return;
  double sum = 0;
  for (int64_t i = row.begin + lane; i < row.end; i += kWarpSize) {
    sum = Add(Squares{}, sum,
              plan.formula.GradientIn(Weights{format.weight}, row, Cursor<1>{i}).of[0]);
  }
  for (int gap = kWarpSize / 2; gap > 0; gap /= 2) sum += ShuffleDown(sum, gap);
  if (lane == 0) plan.formula.MoveRow(row, sum);
}

// One thread for each sum of each chunk.
template <typename Formula, typename Weights>
__global__ void __launch_bounds__(kMarginThreads, 1)
    SumChunks(const __grid_constant__ StepBatch batch, const Plan<Formula>* plans, Format format) {
  const int entry = batch.EntryOf(blockIdx.x);
  const auto plan = plans[batch.entries[entry].position];
  const Margins margins = {batch.entries[entry].whole, batch.entries[entry].rows, false};
  const int64_t width = margins.whole.matrices.width, number = NumberIn(batch, entry);
  const int64_t chunk = number / (width + 1), column = number % (width + 1);
  if (!plan.MovesSlots() || chunk >= margins.ChunkCount()) return;
  const auto* const row_slots =
      static_cast<const RealOf<typename Weights::Element>*>(margins.whole.slots[0]);
  double sum = 0;
  for (int64_t i = margins.TopOf(chunk), end = margins.TopOf(chunk + 1); i < end; ++i) {
    if (column == width) {
      sum += row_slots[i];
    } else {
      const Tile row = margins.Row(i);
      const Cursor<1> at = {row.begin + column};
      sum = Add(Squares{}, sum, plan.formula.GradientIn(Weights{format.weight}, row, at).of[0]);
    }
  }
  margins.SumsOf(chunk)[column] = sum;
}

// One thread for each column.
template <typename Formula>
__global__ void __launch_bounds__(kMarginThreads, 1)
    MoveColumns(const __grid_constant__ StepBatch batch, const Plan<Formula>* plans) {
  const int entry = batch.EntryOf(blockIdx.x);
  const auto plan = plans[batch.entries[entry].position];
  const Margins margins = {batch.entries[entry].whole, batch.entries[entry].rows, false};
  const int64_t width = margins.whole.matrices.width, number = NumberIn(batch, entry);
  if (!plan.MovesSlots() || number >= margins.ColumnCount()) return;
  plan.formula.MoveColumn(margins, number / width, number % width);
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_MARGINS_CUH_
