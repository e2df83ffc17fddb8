// Compiled once per rule, after its header.
//
// A step is one launch of Prepare and then, for each batch of tensors, one of Update. If the rule
// takes norms, Measure and PlanWithNorms come before each Update.
#include <algorithm>

#include "tf_ops/cuda/measure.cuh"
#include "tf_ops/cuda/prepare.cuh"
#include "tf_ops/cuda/rule_launches.cuh"
#include "tf_ops/cuda/step_batch.cuh"
#include "tf_ops/cuda/update.cuh"

namespace fusedopt::cuda {
namespace {

template <typename Weights>
using FormulaOf = Formula<FUSEDOPT_RULE::Rule, RealOf<typename Weights::Element>>;

// Scratch memory holds the tiles' sums, the plans by entry, and the plans by position.
struct Layout {
  int64_t tiles = 0, entries = 0;

  explicit Layout(const Step& step) {
    if (!step.descriptor().Is(kNeedsNorms)) return;
    for (const Buffer& var : step.var) tiles += TileCount(var.size, kTileSize);
    entries = std::min<int64_t>(step.var.size, StepBatch::kCapacity);
  }
};

template <typename Formula>
int64_t ScratchBytes(const Step& step) {
  const Layout layout(step);
  return layout.tiles * sizeof(SquareSums) +
         (layout.entries + step.Inputs().count) * sizeof(Plan<Formula>);
}

template <typename Weights, typename Slots, typename Formula = FormulaOf<Weights>>
void Run(const Step& step, void* scratch, Alarm* alarm, Launcher& launcher) {
  const Layout layout(step);
  auto* const tile_sums = static_cast<SquareSums*>(scratch);
  auto* const entry_plans = reinterpret_cast<Plan<Formula>*>(tile_sums + layout.tiles);
  auto* const plans = entry_plans + layout.entries;
  const ScalarInputs inputs = step.Inputs();
  const bool lazy = step.options[kLazy];
  launcher.Launch(Prepare<Formula>, 1, kPrepareThreads, inputs, plans, step.applied, alarm);

  const auto for_each = [&](auto add) {
    for (int64_t i = 0; i < step.var.size; ++i) {
      const Rows rows = step.RowsOf(i);
      const int64_t size = lazy && rows.width ? rows.count * rows.width : step.var[i].size;
      add({step.Whole(i), rows, inputs.count > 1 ? step.Position(i) : 0},
          TileCount(size, kTileSize));
    }
  };
  InBatches<StepEntry>(for_each, [&](const StepBatch& batch) {
    const auto is_sparse = [](const StepEntry& entry) { return entry.rows.width > 0; };
    const bool densifies =
        !lazy && std::any_of(batch.entries, batch.entries + batch.count, is_sparse);
    launcher.shared_bytes = densifies ? kTileSize * BytesOf(step.format.weight) : 0;
    if constexpr (Formula::kHasNorms) {
      WithWeightCodec(step.format, [&](auto weights) {
        using Exact = decltype(weights);
        if constexpr (std::is_same_v<FormulaOf<Exact>, Formula>) {
          launcher.Launch(Measure<Formula, Exact>, batch.Blocks(),
                          kReduceThreads<typename Exact::Element>, batch, plans, tile_sums);
        }
      });
      launcher.Launch(PlanWithNorms<Formula>, batch.count, kSumThreads, batch, inputs, plans,
                      tile_sums, entry_plans);
    }
    launcher.Launch(Update<Formula, Weights, Slots>, batch.Blocks(), kUpdateThreads, batch,
                    Formula::kHasNorms ? entry_plans : plans, step.format, lazy);
  });
}

}  // namespace

template <>
RuleLaunches LaunchesOf<FUSEDOPT_RULE::Rule>(Format format) {
  return WithCodecs<FormulaOf<Plain<float>>::kHasState>(format, [](auto weights, auto slots) {
    using Weights = decltype(weights);
    return RuleLaunches{ScratchBytes<FormulaOf<Weights>>, Run<Weights, decltype(slots)>};
  });
}

}  // namespace fusedopt::cuda
