// All that a step does to its elements: load them, unscale and clip the gradient, apply the rule
// and weight decay, move the average, and store them. The engines call this, and never a rule.
#ifndef FUSEDOPT_TF_OPS_CORE_STEP_FORMULA_H_
#define FUSEDOPT_TF_OPS_CORE_STEP_FORMULA_H_

#include <limits>
#include <utility>

#include "tf_ops/core/codecs/codecs.h"
#include "tf_ops/core/step/scalar_inputs.h"
#include "tf_ops/core/step/tiling.h"

namespace fusedopt {

template <template <typename> class Rule, typename Real>
struct Formula {
  static constexpr bool kHasNorms = Rule<Real>::kDescriptor.Is(kNeedsNorms);
  static constexpr bool kHasState = !Rule<Real>::kDescriptor.Is(kStateless);

  Rule<Real> rule;
  // The product of the first two could be too small for a float32.
  Real unscale, clip_factor, clip_value, l2, decay, average_mix;
  Dither dither;
  bool clips, dithers;

  static FUSEDOPT_INLINE Formula For(const Scalars& s) {
    const double* h = s.hyperparameters;
    const bool bounded = h[kClipValue] <= std::numeric_limits<Real>::max();
    const bool decoupled = s.options[kDecoupledWeightDecay];
    const Shared shared = {static_cast<uint64_t>(h[kStep]),
                           h[kLr],
                           decoupled ? 0 : h[kWeightDecay],
                           {s.norms[0], s.norms[1]}};
    Formula f;
    f.rule = RuleFor(shared, s, UpTo<CountOf(Rule<Real>::kDescriptor.hyperparameters)>(),
                     UpTo<CountOf(Rule<Real>::kDescriptor.options)>());
    f.unscale = 1 / h[kGradScale];
    f.clip_factor = h[kClipFactor];
    if (h[kClipFactor] < std::numeric_limits<Real>::min()) {
      f.unscale = f.clip_factor = Sqrt(h[kClipFactor] / h[kGradScale]);
    }
    if (s.options[kMaximize]) f.unscale = -f.unscale;
    f.clip_value = bounded ? Narrow<Real>(h[kClipValue]) : std::numeric_limits<Real>::infinity();
    f.l2 = Narrow<Real>(shared.l2);
    f.decay = Narrow<Real>(decoupled ? h[kLr] * h[kWeightDecay] : 0);
    f.average_mix = 1 - h[kEmaMomentum];
    f.clips = bounded || h[kClipFactor] != 1;
    f.dithers = h[kSeed] >= 0;
    f.dither = f.dithers ? Dither::For(h[kSeed], shared.step) : Dither{};
    return f;
  }

  // Calls `reduce(streams, terms)`, where `terms(in, out)` makes the rule's terms from a widened
  // element of each stream.
  template <typename Weights, typename Reduce>
  FUSEDOPT_INLINE void Measure(const Tile& tile, Reduce reduce) const {
    using T = typename Weights::Element;
    const T* streams[1 + Weights::kStreams] = {static_cast<const T*>(tile.grad) +
                                               (tile.begin - tile.grad_origin)};
    for (int k = 0; k < Weights::kStreams; ++k) {
      streams[1 + k] = static_cast<const T*>(k ? tile.remainder : tile.weight) + tile.begin;
    }
    reduce(streams, [f = *this](const auto* in, auto* out) {
      f.rule.Measure(f.Gradient(in[0]), Weights::Decode(in + 1), out);
    });
  }

  // The first two are codecs, and the last two cursors.
  template <typename Weights, typename Slots, typename At>
  FUSEDOPT_INLINE void Update(Weights weights, Slots slots, const Tile& tile, At at,
                              At grad_at) const {
    Update(weights, slots, tile, at, grad_at, UpTo<CountOf(Rule<Real>::kDescriptor.slots)>());
  }

 private:
  template <int kCount>
  using UpTo = std::make_integer_sequence<int, kCount>;
  template <int k>
  static constexpr bool kIsRequired = Rule<Real>::kDescriptor.slots[k].needed_by == nullptr;

  template <int... h, int... o>
  static FUSEDOPT_INLINE Rule<Real> RuleFor(const Shared& shared, [[maybe_unused]] const Scalars& s,
                                            std::integer_sequence<int, h...>,
                                            std::integer_sequence<int, o...>) {
    return Rule<Real>::For(shared, s.hyperparameters[kFirstOwnHyperparameter + h]...,
                           s.options[kFirstOwnOption + o]...);
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Gradient(Lanes grad) const {
    grad = grad * unscale;
    return clips ? Clamp(grad * clip_factor, clip_value) : grad;
  }

  template <typename Weights, typename Slots, typename At, int... k>
  FUSEDOPT_INLINE void Update(Weights weights, Slots slots, const Tile& tile, At at, At grad_at,
                              std::integer_sequence<int, k...>) const {
    using Lanes = decltype(weights.Load(at, nullptr));
    const Lanes grad = weights.Load(grad_at, tile.grad);
    Lanes weight = weights.Load(at, tile.weight, tile.remainder);
    [[maybe_unused]] Lanes state[kMaxSlots] = {(kHasState && (kIsRequired<k> || tile.slots[k])
                                                    ? slots.Load(at, tile.slots[k])
                                                    : Lanes{})...};
    const Lanes change = rule.Change(WithDecay(Gradient(grad), l2, weight), weight, state[k]...);
    weight = weight - WithDecay(change, decay, weight);
    if (Real* const average = static_cast<Real*>(tile.average); kHasState && average) {
      at.Write(Blend(at.Read(average), average_mix, weight), average);
    }

    // One test for all the streams, so that two of them can share a hash.
    const auto store = [&](auto rounding_of) {
      ((kIsRequired<k> || tile.slots[k] ? slots.Store(at, state[k], rounding_of(k), tile.slots[k])
                                        : void()),
       ...);
      if (kHasState)
        weights.Store(at, weight, rounding_of(Dither::kWeight), tile.weight, tile.remainder);
    };
    if constexpr (kHasState && (Weights::kLeastBytes == 2 || Slots::kLeastBytes == 2)) {
      if (dithers) return store([&](int stream) { return Stochastically{dither, stream}; });
    }
    store([](int) { return ToNearest(); });
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_STEP_FORMULA_H_
