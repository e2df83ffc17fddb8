// The op that sorts a sparse gradient's rows, and sums those that repeat.
#ifndef FUSEDOPT_TF_OPS_CORE_STEP_COALESCE_OP_H_
#define FUSEDOPT_TF_OPS_CORE_STEP_COALESCE_OP_H_

#include <memory>

#include "tf_ops/core/op.h"

namespace fusedopt {

std::unique_ptr<Op> NewCoalesce();

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_STEP_COALESCE_OP_H_
