// Plain gradient descent. The optimizers move averages with it, and accumulate wide gradients.
#ifndef FUSEDOPT_TF_OPS_CORE_RULES_DESCENT_H_
#define FUSEDOPT_TF_OPS_CORE_RULES_DESCENT_H_

#include "tf_ops/core/step/descriptor.h"

namespace fusedopt::descent {

template <typename Real>
struct Rule {
  static constexpr Descriptor kDescriptor = {"descent", {}, {}, {}, kRestsAtZero};

  Real rate;

  static FUSEDOPT_INLINE Rule For(const Shared& s) { return {Narrow<Real>(s.lr)}; }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Change(Lanes grad, Lanes) const {
    return rate * grad;
  }
};

}  // namespace fusedopt::descent

#endif  // FUSEDOPT_TF_OPS_CORE_RULES_DESCENT_H_
