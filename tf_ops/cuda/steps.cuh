// A step is one launch of Prepare and then, for each batch of tensors, one of Update. If the rule
// uses norms, Measure and Conclude come before each Update.
#ifndef FUSEDOPT_TF_OPS_CUDA_STEPS_CUH_
#define FUSEDOPT_TF_OPS_CUDA_STEPS_CUH_

#include <algorithm>
#include <utility>

#include "tf_ops/core/step.h"
#include "tf_ops/cuda/launcher.cuh"
#include "tf_ops/cuda/measure.cuh"
#include "tf_ops/cuda/prepare.cuh"
#include "tf_ops/cuda/step_batch.cuh"
#include "tf_ops/cuda/update.cuh"

namespace fusedopt::cuda {

template <typename Pairing>
struct StepLaunches {
  using Rule = typename Pairing::Rule;
  using Weight = typename Pairing::Weight;
  using Slot = typename Pairing::Slot;
  using Real = RealOf<Weight>;
  using Plans = Plan<Rule, Real>*;

  // Scratch memory holds the tiles' sums, the plans by entry, and the plans by position.
  struct Layout {
    int64_t tiles = 0, entries = 0;

    explicit Layout(const Step& step) {
      if constexpr (Rule::kUsesNorms) {
        for (const Buffer& var : step.var) tiles += TileCount(var.size, kTileSize);
        entries = std::min<int64_t>(step.var.size, StepBatch::kCapacity);
      }
    }
  };

  static int64_t ScratchBytes(const Step& step) {
    const Layout layout(step);
    return layout.tiles * sizeof(SquareSums) +
           (layout.entries + step.Inputs().count) * sizeof(Plan<Rule, Real>);
  }

  static void Run(const Step& step, void* scratch, Launcher& launcher) {
    const Layout layout(step);
    auto* const tile_sums = static_cast<SquareSums*>(scratch);
    const auto entry_plans = reinterpret_cast<Plans>(tile_sums + layout.tiles);
    const Plans plans = entry_plans + layout.entries;
    const ScalarInputs inputs = step.Inputs();
    launcher.Launch(Prepare<Rule, Real>, 1, kPrepareThreads, inputs, plans, step.applied,
                    TheAlarm());

    const auto for_each = [&](auto add) {
      for (int64_t i = 0; i < step.var.size; ++i) {
        const Rows rows = step.RowsOf(i);
        const int64_t size = step.lazy && rows.width ? rows.count * rows.width : step.var[i].size;
        add({step.Whole(i), rows, inputs.count > 1 ? step.Position(i) : 0},
            TileCount(size, kTileSize));
      }
    };
    InBatches<StepEntry>(for_each, [&](const StepBatch& batch) {
      const uint32_t tiles = batch.Blocks();
      const auto is_sparse = [](const StepEntry& entry) { return entry.rows.width > 0; };
      const bool densifies =
          !step.lazy && std::any_of(batch.entries, batch.entries + batch.count, is_sparse);
      launcher.shared_bytes = densifies ? kTileSize * sizeof(Weight) : 0;
      if constexpr (Rule::kUsesNorms) {
        launcher.Launch(Measure<Rule, Weight>, tiles, kReduceThreads<Weight>, batch, plans,
                        tile_sums);
        launcher.Launch(Conclude<Rule, Real>, batch.count, kConcludeThreads, batch, inputs, plans,
                        tile_sums, entry_plans);
      }
      launcher.Launch(Update<Rule, Weight, Slot>, tiles, kUpdateThreads, batch,
                      Rule::kUsesNorms ? entry_plans : plans, step.lazy);
    });
  }
};

struct StepFunctions {
  int64_t (*scratch_bytes)(const Step&);
  void (*run)(const Step&, void*, Launcher&);
};

template <int... kEntries>
StepFunctions StepFunctionsOf(const Step& step, std::integer_sequence<int, kEntries...>) {
  const StepFunctions all[] = {
      {StepLaunches<Pairing<kEntries>>::ScratchBytes, StepLaunches<Pairing<kEntries>>::Run}...};
  return all[step.PairingIndex()];
}

inline StepFunctions StepFunctionsOf(const Step& step) {
  return StepFunctionsOf(step, std::make_integer_sequence<int, kPairingCount>());
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_STEPS_CUH_
