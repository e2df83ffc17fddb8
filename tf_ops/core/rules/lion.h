// Lion (Chen et al. 2023).
#ifndef FUSEDOPT_TF_OPS_CORE_RULES_LION_H_
#define FUSEDOPT_TF_OPS_CORE_RULES_LION_H_

#include "tf_ops/core/step/descriptor.h"

namespace fusedopt::lion {

template <typename Real>
struct Rule {
  static constexpr Descriptor kDescriptor = {
      "lion", {{"momentum"}}, {{"beta_1", kUpToOne}, {"beta_2", kUpToOne}}};

  Real rate, beta1, mix1, beta2, mix2;

  static FUSEDOPT_INLINE Rule For(const Shared& s, double beta1, double beta2) {
    return {Narrow<Real>(s.lr), Real(beta1), Real(1 - beta1), Real(beta2), Real(1 - beta2)};
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Change(Lanes grad, Lanes, Lanes& m) const {
    // Not Blends, in which a momentum that has overflowed would lose its sign.
    const Lanes direction = Sign(beta1 * m + mix1 * grad);
    m = beta2 * m + mix2 * grad;
    return rate * direction;
  }
};

}  // namespace fusedopt::lion

#endif  // FUSEDOPT_TF_OPS_CORE_RULES_LION_H_
