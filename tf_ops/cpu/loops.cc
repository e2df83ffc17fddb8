// Compiled once per instruction set. kLoops must stay its only external symbol: see
// FUSEDOPT_INLINE.
#include "tf_ops/cpu/loops.h"

#include <utility>

#include "tf_ops/cpu/lanes.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

constexpr int kCacheLineBytes = 64;

// The arithmetic keeps the processor from looking far enough ahead by itself. Three times this
// distance is slower than no prefetch at all.
constexpr int kPrefetchBytes = 5 * kCacheLineBytes;

// Where one vector lies in each of a tensor's streams.
struct Cursor {
  int64_t index;
  int lane;  // index % kNormLanes, known at compile time in the main loop.
  int count;

  template <typename T>
  LanesOf<T> Read(const T* stream) const {
    if (lane * sizeof(T) % kCacheLineBytes == 0) {
      // As an integer, since the address may lie past the tensor's end.
      __builtin_prefetch(
          reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(stream + index) + kPrefetchBytes));
    }
    return Load(stream + index, count);
  }

  template <typename T>
  void Write(LanesOf<T> lanes, T* stream) const {
    Store(lanes, stream + index, count);
  }
};

// The short last vector takes the same body, so a result does not depend on the vector width.
template <int kWidth, typename Body>
void ForEachVector(const Tile& tile, Body body) {
  int64_t i = tile.begin;
  for (; i + kNormLanes <= tile.end; i += kNormLanes) {
#pragma GCC unroll 8
    for (int lane = 0; lane < kNormLanes; lane += kWidth) body(Cursor{i + lane, lane, kWidth});
  }
  for (int lane = 0; i < tile.end; i += kWidth, lane += kWidth) {
    body(Cursor{i, lane, tile.end - i < kWidth ? static_cast<int>(tile.end - i) : kWidth});
  }
}

template <typename Rule, typename Weight, typename Slot>
__attribute__((flatten)) void Update(const Scalars& scalars, const Tile& shared_tile) {
  // Local copies, which the stores below cannot alias.
  const Tile tile = shared_tile;
  const auto c = Rule::template Prepare<RealOf<Weight>>(scalars);
  auto* const weights = static_cast<Weight*>(tile.weight);
  auto* const grads = static_cast<const Weight*>(tile.grad);
  const auto for_each_slot = [&](auto visit) {
    constexpr int kRequired = Rule::kSignature.required_slots, kAll = Rule::kSignature.SlotCount();
    for (int k = 0; k < kAll; ++k) {
      if (k < kRequired || tile.slots[k]) visit(k, static_cast<Slot*>(tile.slots[k]));
    }
  };
  ForEachVector<kWidth<Weight>>(tile, [&](Cursor at) {
    LanesOf<Weight> grad = at.Read(grads), weight = at.Read(weights), slots[kMaxSlots] = {};
    for_each_slot([&](int k, Slot* slot) { slots[k] = at.Read(slot); });
    Rule::Update(c, grad, weight, slots);
    at.Write(weight, weights);
    for_each_slot([&](int k, Slot* slot) { at.Write(slots[k], slot); });
  });
}

template <typename Rule, typename Weight>
__attribute__((flatten)) SquareSums Measure(const Scalars& scalars, const Tile& tile) {
  if (!Rule::NeedsNorms(scalars)) return {};
  const auto c = Rule::template Prepare<RealOf<Weight>>(scalars);
  auto* const weights = static_cast<const Weight*>(tile.weight);
  auto* const grads = static_cast<const Weight*>(tile.grad);
  Doubles sums[kNormCount][kNormLanes / kWidth<double>] = {};
  ForEachVector<kWidth<Weight>>(tile, [&](Cursor at) {
    LanesOf<Weight> terms[kNormCount];
    Rule::Measure(c, at.Read(grads), at.Read(weights), terms);
    for (int k = 0; k < kNormCount; ++k) AddSquares(terms[k], &sums[k][at.lane / kWidth<double>]);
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
