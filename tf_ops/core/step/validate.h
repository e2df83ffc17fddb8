#ifndef FUSEDOPT_TF_OPS_CORE_STEP_VALIDATE_H_
#define FUSEDOPT_TF_OPS_CORE_STEP_VALIDATE_H_

#include "tf_ops/core/step/step.h"

namespace fusedopt {

// What is wrong with `step`, as Op::Validate says. An engine may run only a step that passed.
Fault Validate(const Step& step, Memory memory);

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_STEP_VALIDATE_H_
