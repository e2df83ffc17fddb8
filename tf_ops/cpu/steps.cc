// The whole list is one queue of tasks, which threads claim in order within a single fork-join.
// A tensor's tasks are one update per tile, preceded, if the rule uses norms, by one measurement
// per tile. Keeping a tensor's two passes together lets the second find its bytes in cache.
#include "tf_ops/cpu/steps.h"

#include <atomic>
#include <new>
#include <thread>

#include "tf_ops/core/norms/reducers.h"
#include "tf_ops/core/step/tiling.h"
#include "tf_ops/cpu/tensor_work.h"

namespace fusedopt::cpu {
namespace {

struct Progress {
  int64_t first_task;
  int64_t end_task;
  std::atomic<int64_t> unmeasured_tiles;
  std::atomic<bool> has_total;
  SquareSums total;
};

class Queue {
 public:
  Queue(const Step& step, Loops loops, void* scratch)
      : step_(step),
        inputs_(step.Inputs()),
        loops_(loops),
        has_norms_(step.descriptor().Is(kNeedsNorms)),
        progress_(static_cast<Progress*>(scratch)),
        tile_sums_(reinterpret_cast<SquareSums*>(progress_ + step.var.size)) {
    for (int64_t i = 0; i < step.var.size; ++i) {
      const int64_t tiles = TensorWork(step, i).Parts(), first = task_count_;
      // A lone tile is measured and updated by one task.
      task_count_ += has_norms_ && tiles > 1 ? 2 * tiles : tiles;
      new (progress_ + i) Progress{first, task_count_, {tiles}, {false}, {}};
    }
  }

  void Drain() {
    int64_t tensor = 0;
    for (int64_t task; (task = next_task_.fetch_add(1, std::memory_order_relaxed)) < task_count_;) {
      while (task >= progress_[tensor].end_task) ++tensor;
      Do(tensor, task);
    }
  }

 private:
  void Do(int64_t tensor, int64_t task) {
    Progress& progress = progress_[tensor];
    Scalars scalars = inputs_.At(step_.Position(tensor));
    const int64_t from_first = task - progress.first_task, from_last = progress.end_task - 1 - task;
    const TensorWork work(step_, tensor);
    if (!has_norms_) return work.Update(loops_, scalars, from_first);

    const int64_t tiles = work.Parts();
    if (from_first < tiles) {
      tile_sums_[task] = work.Measure(loops_, scalars, from_first);
      if (progress.unmeasured_tiles.fetch_sub(1, std::memory_order_acq_rel) == 1) {
        progress.total = MergeInPairs(Squares{}, tile_sums_ + progress.first_task, tiles);
        progress.has_total.store(true, std::memory_order_release);
      }
    }
    if (from_last < tiles) {
      // Every measurement of this tensor was claimed before this task, by a thread that is running
      // it now, so the wait is at most one tile long however few threads the pool really lends.
      while (!progress.has_total.load(std::memory_order_acquire)) std::this_thread::yield();
      for (int k = 0; k < kNormCount; ++k) scalars.norms[k] = Sqrt(progress.total.of[k]);
      // Backwards: the tiles measured last are the likeliest to be in cache.
      work.Update(loops_, scalars, from_last);
    }
  }

  const Step& step_;
  const ScalarInputs inputs_;
  const Loops loops_;
  const bool has_norms_;
  Progress* const progress_;     // By tensor.
  SquareSums* const tile_sums_;  // By task.
  int64_t task_count_ = 0;
  alignas(64) std::atomic<int64_t> next_task_{0};
};

}  // namespace

int64_t StepScratchBytes(const Step& step) {
  int64_t bytes = 0;
  for (const Buffer& var : step.var) {
    bytes += sizeof(Progress) + 2 * TileCount(var.size, kTileSize) * sizeof(SquareSums);
  }
  return bytes;
}

void RunStep(const Step& step, const LoopTable& table, const Threads& threads, void* scratch) {
  const bool skipped = step.Inputs().Skipped();
  if (step.applied) *step.applied = !skipped;
  if (skipped) return;
  Queue queue(step, table.of_rule[step.rule](step.format), scratch);
  int64_t elements = 0;
  for (int64_t i = 0; i < step.var.size; ++i) elements += TensorWork(step, i).Elements();
  threads.Share(elements, [&queue] { queue.Drain(); });
}

}  // namespace fusedopt::cpu
