// Adafactor (Shazeer and Stern 2018, algorithms 4 to 6). step/matrices.h applies the factors.
#ifndef FUSEDOPT_TF_OPS_CORE_RULES_ADAFACTOR_H_
#define FUSEDOPT_TF_OPS_CORE_RULES_ADAFACTOR_H_

#include "tf_ops/core/step/descriptor.h"

namespace fusedopt::adafactor {

template <typename Real>
struct Rule {
  static constexpr Descriptor kDescriptor = {"adafactor",
                                             {{"r", Slot::kPerRow}, {"c", Slot::kPerColumn}},
                                             {{"beta_2_decay", kNegativePower},
                                              {"epsilon_1", kNonNegative},
                                              {"epsilon_2", kNonNegative},
                                              {"clip_threshold", {1e-300, kInfinity, "above 0"}}},
                                             {{"relative_step"}},
                                             kNeedsStep | kMeasuresChange};

  Real rate, keep, mix, epsilon;

  static FUSEDOPT_INLINE Rule For(const Shared& s, double decay, double epsilon1, double epsilon2,
                                  double threshold, bool relative_step) {
    const double t = static_cast<double>(s.step), mix = 1 / Exponent<double>::Of(-decay).Raise(t);
    const double root_size = Sqrt(Max(s.size, 1.0)), limit = 1 / Sqrt(t);
    const double scale = Max(epsilon2, s.norms[0] / root_size),
                 excess = Max(1.0, s.norms[1] / root_size / threshold);
    const double lr = relative_step && limit < s.lr ? limit : s.lr;
    return {Narrow<Real>(lr * scale / excess), Real(1 - mix), Real(mix), Narrow<Real>(epsilon1)};
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Accumulate(Lanes average, Lanes mean_square) const {
    return keep * average + mix * (mean_square + epsilon);
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Factor(Lanes average) const {
    return Real(1) / Sqrt(average);
  }

  template <typename Lanes>
  FUSEDOPT_INLINE Lanes Change(Lanes scaled_grad, Lanes) const {
    return scaled_grad;
  }
};

}  // namespace fusedopt::adafactor

#endif  // FUSEDOPT_TF_OPS_CORE_RULES_ADAFACTOR_H_
