// The ops that apply a rule.
#ifndef FUSEDOPT_TF_OPS_CORE_STEP_STEP_OP_H_
#define FUSEDOPT_TF_OPS_CORE_STEP_STEP_OP_H_

#include <memory>
#include <vector>

#include "tf_ops/core/op.h"

namespace fusedopt {

// Their options start with the two dtypes.
inline constexpr int kDTypeOptions = 2;

// One for each rule, such as "Apply(adam)", and those that came before the op Apply.
std::vector<std::unique_ptr<const Op>> NewStepOps();

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_STEP_STEP_OP_H_
