// Compiled once per instruction set. kLoops must stay its only external symbol: see
// FUSEDOPT_INLINE.
#include "tf_ops/cpu/loops.h"

#include <utility>

#include "tf_ops/cpu/lanes.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

// Calls body(index, count) on runs of kRun elements. The shorter last run takes the same body, so
// that an element's result does not depend on the vector width.
template <int kRun, typename Body>
FUSEDOPT_INLINE void ForEachRun(int64_t begin, int64_t end, Body body) {
  for (; begin + kRun <= end; begin += kRun) body(begin, kRun);
  if (begin < end) body(begin, end - begin);
}

template <typename Rule, typename Weight, typename Slot>
void Update(const Scalars& scalars, const Tile& shared_tile) {
  // Local copies, which the stores below cannot alias.
  const Tile tile = shared_tile;
  const auto c = Rule::template Prepare<RealOf<Weight>>(scalars);
  auto* const weights = static_cast<Weight*>(tile.weight);
  auto* const grads = static_cast<const Weight*>(tile.grad);
  const auto slot = [&](int k) { return static_cast<Slot*>(tile.slots[k]); };
  const auto has_slot = [&](int k) {
    return k < Rule::kSignature.required_slots || (Rule::kSignature.slots[k] && slot(k));
  };
  ForEachRun<kWidth<Weight>>(
      tile.begin, tile.end, [&](int64_t i, int count) __attribute__((always_inline)) {
        LanesOf<Weight> weight = Load(weights + i, count), slots[kMaxSlots] = {};
        for (int k = 0; k < kMaxSlots; ++k) {
          if (has_slot(k)) slots[k] = Load(slot(k) + i, count);
        }
        Rule::Update(c, Load(grads + i, count), weight, slots);
        Store(weight, weights + i, count);
        for (int k = 0; k < kMaxSlots; ++k) {
          if (has_slot(k)) Store(slots[k], slot(k) + i, count);
        }
      });
}

template <typename Rule, typename Weight>
SquareSums Measure(const Scalars& scalars, const Tile& tile) {
  if (!Rule::NeedsNorms(scalars)) return {};
  const auto c = Rule::template Prepare<RealOf<Weight>>(scalars);
  auto* const weights = static_cast<const Weight*>(tile.weight);
  auto* const grads = static_cast<const Weight*>(tile.grad);
  Doubles sums[kNormCount][kNormLanes / kWidth<double>] = {};
  ForEachRun<kNormLanes>(
      tile.begin, tile.end, [&](int64_t i, int count) __attribute__((always_inline)) {
        for (int lane = 0; lane < kNormLanes && lane < count; lane += kWidth<Weight>) {
          const int part = count - lane < kWidth<Weight> ? count - lane : kWidth<Weight>;
          LanesOf<Weight> terms[kNormCount];
          Rule::Measure(c, Load(grads + i + lane, part), Load(weights + i + lane, part), terms);
          for (int k = 0; k < kNormCount; ++k)
            AddSquares(terms[k], &sums[k][lane / kWidth<double>]);
        }
      });
  SquareSums result;
  for (int k = 0; k < kNormCount; ++k) {
    double lanes[kNormLanes];
    __builtin_memcpy(lanes, sums[k], sizeof(lanes));
    result.of[k] = FoldLanes(lanes);
  }
  return result;
}

template <int kEntry>
constexpr Loops LoopsAt() {
  using Rule = std::tuple_element_t<kEntry / kFormatCount, Rules>;
  using Weight = Storage<kFormats[kEntry % kFormatCount].weight>;
  using Slot = Storage<kFormats[kEntry % kFormatCount].slot>;
  Loops loops = {Update<Rule, Weight, Slot>, nullptr};
  if constexpr (Rule::kUsesNorms) loops.measure = Measure<Rule, Weight>;
  return loops;
}

template <int... kEntries>
constexpr LoopTable MakeTable(std::integer_sequence<int, kEntries...>) {
  return {{LoopsAt<kEntries>()...}};
}

}  // namespace

extern constexpr LoopTable kLoops =
    MakeTable(std::make_integer_sequence<int, kRuleCount * kFormatCount>());

}  // namespace fusedopt::cpu::FUSEDOPT_ISA
