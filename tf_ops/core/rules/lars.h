// Layer-wise adaptive rate scaling (You, Gitman and Ginsburg 2017), and its optax and timm forms.
#ifndef FUSEDOPT_TF_OPS_CORE_RULES_LARS_H_
#define FUSEDOPT_TF_OPS_CORE_RULES_LARS_H_

#include "tf_ops/core/norms/trust_ratio.h"
#include "tf_ops/core/step/descriptor.h"

namespace fusedopt::lars {

template <typename Real>
struct Rule {
  static constexpr Descriptor kDescriptor = {
      "lars",
      {{"momentum"}},
      {{"momentum", kUpToOne},
       {"trust_coefficient", kNonNegative},
       {"epsilon", kNonNegative},
       {"adapt", kOnOrOff}},
      {{"nesterov"}, {"clip_trust"}, {"variant", {"paper", "optax", "timm"}}},
      kMeasuresTerms | kWidelyUsed};

  Real decay_in_norm, momentum, rate_before_momentum, rate_after_momentum;
  bool nesterov, is_measured;

  static FUSEDOPT_INLINE Rule For(const Shared& s, double momentum, double trust, double epsilon,
                                  bool adapt, bool nesterov, bool clip_trust, int variant) {
    const bool optax = variant == 1, timm = variant == 2;
    double ratio = adapt ? TrustRatio(s.norms, trust, optax ? 0 : s.l2, epsilon) : 1;
    if (adapt && clip_trust) ratio = ratio >= s.lr ? 1 : ratio / s.lr;
    return {Narrow<Real>(optax ? s.l2 : 0), Real(momentum), Narrow<Real>(ratio * (timm ? 1 : s.lr)),
            Narrow<Real>(timm ? s.lr : 1),  nesterov,       adapt};
  }

  template <typename Lanes>
  FUSEDOPT_INLINE void Measure(Lanes grad, Lanes weight, Lanes* terms) const {
    terms[0] = weight;
    terms[1] = WithDecay(grad, decay_in_norm, weight);
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Change(Lanes grad, Lanes, Lanes& velocity) const {
    const Lanes push = rate_before_momentum * grad;
    velocity = momentum * velocity + push;
    return rate_after_momentum * (nesterov ? momentum * velocity + push : velocity);
  }
};

}  // namespace fusedopt::lars

#endif  // FUSEDOPT_TF_OPS_CORE_RULES_LARS_H_
