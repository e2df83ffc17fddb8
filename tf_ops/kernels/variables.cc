#include "tf_ops/kernels/variables.h"

#include <algorithm>
#include <utility>

#include "tensorflow/core/framework/resource_mgr.h"

namespace fusedopt {

namespace tf = ::tensorflow;

absl::Status LockedVariables::Lock(tf::OpKernelContext* context, const Node& node) {
  const int count = node.variable_count();
  variables_.resize(count);
  std::vector<std::pair<decltype(variables_[0]->mu()), int>> mutexes(count);
  for (int i = 0; i < count; ++i) {
    const tf::Tensor& handle = context->input(node.InputAt(i));
    if (handle.NumElements() != 1) {
      return node.Error(absl::StatusCode::kInvalidArgument,
                        absl::StrCat(node.NameOf(i), " holds ", handle.NumElements(),
                                     " handles, but must hold one."));
    }
    const absl::Status found =
        LookupResource(context, handle.unaligned_flat<tf::ResourceHandle>()(0), &variables_[i]);
    if (!found.ok()) {
      return node.Error(
          absl::StatusCode::kFailedPrecondition,
          absl::StrCat(node.NameOf(i),
                       " is not an initialized variable on this device: ", found.message()));
    }
    mutexes[i] = {variables_[i]->mu(), i};
  }

  // TensorFlow's own ops lock in order of address too, so nothing can deadlock.
  std::sort(mutexes.begin(), mutexes.end());
  locks_.reserve(count);
  for (int k = 0; k < count; ++k) {
    if (k > 0 && mutexes[k].first == mutexes[k - 1].first) {
      return node.SameVariableError(mutexes[k - 1].second, mutexes[k].second);
    }
    locks_.emplace_back(*mutexes[k].first);
  }

  for (int i = 0; i < count; ++i) {
    if (!variables_[i]->is_initialized || !tensor(i).IsInitialized()) {
      return node.Error(absl::StatusCode::kFailedPrecondition,
                        node.NameOf(i) + " is not initialized.");
    }
    TF_RETURN_IF_ERROR(node.CheckDtype(i, tensor(i).dtype()));
  }
  return absl::OkStatus();
}

}  // namespace fusedopt
