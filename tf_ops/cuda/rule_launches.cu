// Compiled once per rule, after its header.
//
// A step is one launch of Prepare and then, for each batch of tensors, one of Update. If the rule
// takes norms, Measure and PlanWithNorms come before each Update. A factored rule's slots move
// before any of that.
#include <algorithm>

#include "tf_ops/cuda/margins.cuh"
#include "tf_ops/cuda/measure.cuh"
#include "tf_ops/cuda/prepare.cuh"
#include "tf_ops/cuda/rule_launches.cuh"
#include "tf_ops/cuda/step_batch.cuh"
#include "tf_ops/cuda/update.cuh"

namespace fusedopt::cuda {
namespace {

template <typename Weights>
using FormulaOf = Formula<FUSEDOPT_RULE::Rule, RealOf<typename Weights::Element>>;

// Calls `use(entry, margins)` for each tensor, and returns the doubles of scratch memory that their
// matrices take.
template <typename Use>
int64_t ForEachEntry(const Step& step, double* scratch, Use use) {
  const bool has_values_for_each = step.Inputs().count > 1;
  int64_t taken = 0;
  for (int64_t i = 0; i < step.var.size; ++i) {
    StepEntry entry = {step.Whole(i), step.RowsOf(i), has_values_for_each ? step.Position(i) : 0};
    const Margins margins = {entry.whole, entry.rows, step.options[kLazy] != 0};
    if (step.descriptor().HasColumns()) {
      if (scratch) entry.whole.matrices.scratch = scratch + taken;
      taken += margins.ScratchDoubles();
    }
    use(entry, margins);
  }
  return taken;
}

// Scratch memory holds the matrices', the tiles' sums, the plans by entry, and the plans by
// position.
struct Layout {
  int64_t doubles, tiles = 0, entries = 0;

  explicit Layout(const Step& step) : doubles(ForEachEntry(step, nullptr, [](auto&&...) {})) {
    if (!step.descriptor().Is(kNeedsNorms)) return;
    for (const Buffer& var : step.var) tiles += TileCount(var.size, kTileSize);
    entries = std::min<int64_t>(step.var.size, StepBatch::kCapacity);
  }
};

template <typename Formula>
int64_t ScratchBytes(const Step& step) {
  const Layout layout(step);
  return layout.doubles * sizeof(double) + layout.tiles * sizeof(SquareSums) +
         (layout.entries + step.Inputs().count) * sizeof(Plan<Formula>);
}

template <typename Weights, typename Slots, typename Formula = FormulaOf<Weights>>
void Run(const Step& step, void* scratch, Alarm* alarm, Launcher& launcher) {
  const Layout layout(step);
  auto* const doubles = static_cast<double*>(scratch);
  auto* const tile_sums = reinterpret_cast<SquareSums*>(doubles + layout.doubles);
  auto* const entry_plans = reinterpret_cast<Plan<Formula>*>(tile_sums + layout.tiles);
  auto* const plans = entry_plans + layout.entries;
  const ScalarInputs inputs = step.Inputs();
  const bool lazy = step.options[kLazy];
  launcher.Launch(Prepare<Formula>, 1, kPrepareThreads, inputs, plans, step.applied, alarm);

  // `blocks(margins)` is how many a tensor needs.
  const auto in_batches = [&](auto blocks, auto launch) {
    const auto for_each = [&](auto add) {
      ForEachEntry(step, doubles, [&](const StepEntry& entry, const Margins& margins) {
        add(entry, blocks(margins));
      });
    };
    InBatches<StepEntry>(for_each, launch);
  };
  const auto over_margins = [&](auto kernel, auto threads, auto... arguments) {
    in_batches([&](const Margins& m) { return TileCount(threads(m), kMarginThreads); },
               [&](const StepBatch& batch) {
                 launcher.Launch(kernel, batch.Blocks(), kMarginThreads, batch, plans,
                                 arguments...);
               });
  };
  if constexpr (Formula::kIsFactored) {
    over_margins(
        MoveRows<Formula, Weights>, [](const Margins& m) { return m.RowCount() * kWarpSize; },
        step.format, lazy);
  }
  if constexpr (Formula::kHasColumns) {
    over_margins(
        SumChunks<Formula, Weights>,
        [](const Margins& m) { return m.ChunkCount() * (m.whole.matrices.width + 1); },
        step.format);
    over_margins(MoveColumns<Formula>, [](const Margins& m) { return m.ColumnCount(); });
  }

  const auto tiles = [](const Margins& m) {
    return TileCount(m.lazy && m.sparse.width ? m.sparse.count * m.sparse.width : m.whole.end,
                     kTileSize);
  };
  in_batches(tiles, [&](const StepBatch& batch) {
    const auto is_sparse = [](const StepEntry& entry) { return entry.rows.width > 0; };
    const bool densifies =
        !lazy && std::any_of(batch.entries, batch.entries + batch.count, is_sparse);
    launcher.shared_bytes =
        DecodedBytes(step.format) + (densifies ? kTileSize * BytesOf(step.format.weight) : 0);
    if constexpr (Formula::kHasNorms) {
      launcher.Launch(Measure<Formula, Weights, Slots>, batch.Blocks(),
                      kReduceThreads<kLanes<Weights, Slots>>, batch, plans, step.format, tile_sums);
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
  return WithCodecs<FormulaOf<Plain<float>>::kIs<kWidelyUsed>>(
      format, [](auto weights, auto slots) {
        using Weights = decltype(weights);
        return RuleLaunches{ScratchBytes<FormulaOf<Weights>>, Run<Weights, decltype(slots)>};
      });
}

}  // namespace fusedopt::cuda
