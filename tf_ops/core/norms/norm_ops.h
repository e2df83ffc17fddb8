// The ops that take norms.
#ifndef FUSEDOPT_TF_OPS_CORE_NORMS_NORM_OPS_H_
#define FUSEDOPT_TF_OPS_CORE_NORMS_NORM_OPS_H_

#include <memory>
#include <vector>

#include "tf_ops/core/op.h"

namespace fusedopt {

// Marks the axes of a tensor of this rank that `axis` names, or all of them if it is empty.
Fault ReducedAxes(Span<int64_t> axis, int64_t rank, std::vector<bool>& reduced);

std::unique_ptr<Op> NewVectorNorm();
std::unique_ptr<Op> NewForeachNorm();

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_NORMS_NORM_OPS_H_
