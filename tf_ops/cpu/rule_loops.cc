// A rule over one tile: its update, and its norms. Compiled once per rule and instruction set,
// after the rule's header. Each external symbol must name the instruction set: see FUSEDOPT_INLINE.
#include "tf_ops/core/step/formula.h"
#include "tf_ops/cpu/lanes.h"
#include "tf_ops/cpu/loops.h"
#include "tf_ops/cpu/reduce.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

template <typename Weights>
using FormulaOf = Formula<FUSEDOPT_RULE::Rule, RealOf<typename Weights::Element>>;

template <typename Weights, typename Slots>
__attribute__((flatten)) void Update(const Scalars& scalars, Format format, const Tile* tiles,
                                     int count) {
  const auto formula = FormulaOf<Weights>::For(scalars);
  for (int i = 0; i < count; ++i) {
    const Tile tile = tiles[i];  // A copy, which the stores cannot alias.
    ForEachVector<kWidth<typename Weights::Element>>(tile.begin, tile.end, [&](auto at) {
      formula.Update(Weights{format.weight}, Slots{format.slot}, tile, at,
                     {at.index - tile.grad_origin, at.count});
    });
  }
}

template <typename Weights>
__attribute__((flatten)) SquareSums Measure(const Scalars& scalars, const Tile& tile) {
  SquareSums sums = {};
  if constexpr (FormulaOf<Weights>::kHasNorms) {
    const auto formula = FormulaOf<Weights>::For(scalars);
    if (!formula.rule.is_measured) return sums;
    formula.template Measure<Weights>(tile, [&](const auto& streams, auto terms) {
      Reduce<kTileSize>(Squares{}, streams, tile.end - tile.begin, terms, sums.of);
    });
  }
  return sums;
}

}  // namespace

template <template <typename> class Rule>
Loops LoopsOf(Format format) {
  constexpr bool kIsWidelyUsed = kIsCurrentInstructionSet && FormulaOf<Plain<float>>::kHasState;
  return {WithCodecs<kIsWidelyUsed>(
              format,
              [](auto weights, auto slots) { return &Update<decltype(weights), decltype(slots)>; }),
          WithWeightCodec(format, [](auto weights) { return &Measure<decltype(weights)>; })};
}

template Loops LoopsOf<FUSEDOPT_RULE::Rule>(Format);

}  // namespace fusedopt::cpu::FUSEDOPT_ISA
