// The ratio of You, Gitman and Ginsburg 2017, from the norms of a weight and of its gradient.
#ifndef FUSEDOPT_TF_OPS_CORE_NORMS_TRUST_RATIO_H_
#define FUSEDOPT_TF_OPS_CORE_NORMS_TRUST_RATIO_H_

#include "tf_ops/core/arithmetic.h"

namespace fusedopt {

// The paper has no guard, and would leave a zero-initialized tensor at zero for ever.
FUSEDOPT_INLINE double TrustRatio(const double* norms, double trust, double decay, double epsilon) {
  const double weight_norm = norms[0], grad_norm = norms[1];
  if (weight_norm == 0 || grad_norm == 0) return 1;
  return trust * weight_norm / (grad_norm + decay * weight_norm + epsilon);
}

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_NORMS_TRUST_RATIO_H_
