// Adagrad with one accumulator for each row, as in FBGEMM. step/matrices.h applies the factors.
#ifndef FUSEDOPT_TF_OPS_CORE_RULES_ROWWISE_ADAGRAD_H_
#define FUSEDOPT_TF_OPS_CORE_RULES_ROWWISE_ADAGRAD_H_

#include "tf_ops/core/step/descriptor.h"

namespace fusedopt::rowwise_adagrad {

template <typename Real>
struct Rule {
  static constexpr Descriptor kDescriptor = {"rowwise_adagrad",
                                             {{"accumulator", Slot::kPerRow}},
                                             {{"epsilon", kNonNegative}},
                                             {},
                                             kRestsAtZero};

  Real rate, epsilon;

  static FUSEDOPT_INLINE Rule For(const Shared& s, double epsilon) {
    return {Narrow<Real>(s.lr), Narrow<Real>(epsilon)};
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Accumulate(Lanes sum, Lanes mean_square) const {
    return sum + mean_square;
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Factor(Lanes sum) const {
    return Real(1) / (Sqrt(sum) + epsilon);
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Change(Lanes scaled_grad, Lanes) const {
    return rate * scaled_grad;
  }
};

}  // namespace fusedopt::rowwise_adagrad

#endif  // FUSEDOPT_TF_OPS_CORE_RULES_ROWWISE_ADAGRAD_H_
