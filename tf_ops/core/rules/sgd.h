// Momentum SGD, classical or Nesterov's (Sutskever et al. 2013). The rate is inside the velocity.
#ifndef FUSEDOPT_TF_OPS_CORE_RULES_SGD_H_
#define FUSEDOPT_TF_OPS_CORE_RULES_SGD_H_

#include "tf_ops/core/step/descriptor.h"

namespace fusedopt::sgd {

template <typename Real>
struct Rule {
  static constexpr Descriptor kDescriptor = {
      "sgd",
      {{"momentum", Slot::kSigned, /*needed_by=*/"momentum"}},
      {{"momentum", kUpToOne}},
      {{"nesterov"}},
      kRestsAtZero | kWidelyUsed};

  Real rate, momentum;
  bool nesterov;

  static FUSEDOPT_INLINE Rule For(const Shared& s, double momentum, bool nesterov) {
    return {Narrow<Real>(s.lr), Real(momentum), nesterov};
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Change(Lanes grad, Lanes, Lanes& velocity) const {
    const Lanes push = rate * grad, change = push - momentum * velocity;
    velocity = Real(-1) * change;
    return nesterov ? push + momentum * change : change;
  }
};

}  // namespace fusedopt::sgd

#endif  // FUSEDOPT_TF_OPS_CORE_RULES_SGD_H_
