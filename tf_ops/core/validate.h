#ifndef FUSEDOPT_TF_OPS_CORE_VALIDATE_H_
#define FUSEDOPT_TF_OPS_CORE_VALIDATE_H_

#include <optional>
#include <string>

#include "tf_ops/core/step.h"

namespace fusedopt {

// What is wrong with `step`, if anything: its lists' lengths, shapes and dtypes, and the values of
// its scalar inputs. An engine may run only a step that passed.
std::optional<std::string> Validate(const Step& step);

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_VALIDATE_H_
