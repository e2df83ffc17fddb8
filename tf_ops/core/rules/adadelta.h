// Adadelta (Zeiler 2012), with a learning rate.
#ifndef FUSEDOPT_TF_OPS_CORE_RULES_ADADELTA_H_
#define FUSEDOPT_TF_OPS_CORE_RULES_ADADELTA_H_

#include "tf_ops/core/step/descriptor.h"

namespace fusedopt::adadelta {

template <typename Real>
struct Rule {
  static constexpr Descriptor kDescriptor = {
      "adadelta",
      {{"accumulated_grad", Slot::kSquares}, {"accumulated_delta_var", Slot::kSquares}},
      {{"rho", kUpToOne}, {"epsilon", kNonNegative}}};

  Real rate, rho, mix, epsilon;

  static FUSEDOPT_INLINE Rule For(const Shared& s, double rho, double epsilon) {
    return {Narrow<Real>(s.lr), Real(rho), Real(1 - rho), Narrow<Real>(epsilon)};
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Change(Lanes grad, Lanes, Lanes& grads, Lanes& deltas) const {
    grads = rho * grads + mix * grad * grad;
    const Lanes delta = grad * Sqrt((deltas + epsilon) / (grads + epsilon));
    deltas = rho * deltas + mix * delta * delta;
    return rate * delta;
  }
};

}  // namespace fusedopt::adadelta

#endif  // FUSEDOPT_TF_OPS_CORE_RULES_ADADELTA_H_
