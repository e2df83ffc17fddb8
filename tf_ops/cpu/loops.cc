// Compiled once per instruction set. kLoops must stay its only external symbol: see
// FUSEDOPT_INLINE.
#include "tf_ops/cpu/loops.h"

#include <utility>

#include "tf_ops/cpu/norm_loops.h"
#include "tf_ops/cpu/step_loops.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

void Zero(char* to, int64_t bytes) { ZeroPastCache(to, bytes); }

template <typename T>
__attribute__((flatten)) void SumRows(const Coalescing& job, const RowKey* keys, int64_t begin,
                                      int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    job.sorted[row] = keys[row].index;
    const int64_t run_end = job.EndOfRun(keys, row);
    ForEachVector<kWidth<T>>(job.width, [&](auto at) {
      decltype(at.template Read<T>(nullptr)) sum = {};
      for (int64_t first = row; first < run_end; first += kRowsInPart) {
        decltype(sum) part = {};
        for (int64_t i = first; i < run_end && i < first + kRowsInPart; ++i) {
          part += at.Read(static_cast<const T*>(job.values) + keys[i].position * job.width);
        }
        sum += part;
      }
      at.Write(sum, static_cast<T*>(job.sums) + row * job.width);
    });
  }
}

template <typename Pairing>
constexpr Loops LoopsOf() {
  using Rule = typename Pairing::Rule;
  using Weight = typename Pairing::Weight;
  Loops loops = {Update<Rule, Weight, typename Pairing::Slot>, nullptr};
  if constexpr (Rule::kUsesNorms) loops.measure = Measure<Rule, Weight>;
  return loops;
}

template <int... kEntries>
constexpr LoopTable MakeTable(std::integer_sequence<int, kEntries...>) {
  return {{LoopsOf<Pairing<kEntries>>()...},
          {TakeNorms<float>, TakeNorms<double>, TakeNorms<Float16>, TakeNorms<Bfloat16>},
          {SumRows<float>, SumRows<double>, SumRows<Float16>, SumRows<Bfloat16>},
          Zero};
}

}  // namespace

extern constexpr LoopTable kLoops = MakeTable(std::make_integer_sequence<int, kPairingCount>());

}  // namespace fusedopt::cpu::FUSEDOPT_ISA
