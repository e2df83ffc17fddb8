#include "tf_ops/kernels/variables.h"

#include <algorithm>
#include <utility>

#include "tensorflow/core/framework/resource_mgr.h"

namespace fusedopt {

namespace tf = ::tensorflow;

absl::Status LockedVariables::Lock(tf::OpKernelContext* context, int count,
                                   absl::FunctionRef<std::string(int)> name_of) {
  variables_.resize(count);
  std::vector<std::pair<decltype(variables_[0]->mu()), int>> mutexes(count);
  for (int i = 0; i < count; ++i) {
    const tf::Tensor& handle = context->input(i);
    if (handle.NumElements() != 1) {
      return absl::InvalidArgumentError(absl::StrCat(name_of(i), " holds ", handle.NumElements(),
                                                     " handles, but must hold one."));
    }
    const absl::Status found =
        LookupResource(context, handle.unaligned_flat<tf::ResourceHandle>()(0), &variables_[i]);
    if (!found.ok()) {
      return absl::FailedPreconditionError(absl::StrCat(
          name_of(i), " is not an initialized variable on this device: ", found.message()));
    }
    mutexes[i] = {variables_[i]->mu(), i};
  }

  // TensorFlow's own ops lock in order of address too, so nothing can deadlock.
  std::sort(mutexes.begin(), mutexes.end());
  locks_.reserve(count);
  for (int k = 0; k < count; ++k) {
    if (k > 0 && mutexes[k].first == mutexes[k - 1].first) {
      return absl::InvalidArgumentError(absl::StrCat(name_of(mutexes[k - 1].second), " and ",
                                                     name_of(mutexes[k].second),
                                                     " are the same variable."));
    }
    locks_.emplace_back(*mutexes[k].first);
  }

  for (int i = 0; i < count; ++i) {
    if (!variables_[i]->is_initialized || !tensor(i).IsInitialized()) {
      return absl::FailedPreconditionError(absl::StrCat(name_of(i), " is not initialized."));
    }
    const tf::DataType dtype = tensor(i).dtype();
    if (dtype != tf::DT_FLOAT && dtype != tf::DT_DOUBLE && dtype != tf::DT_HALF &&
        dtype != tf::DT_BFLOAT16) {
      return absl::InvalidArgumentError(
          absl::StrCat(name_of(i), " has dtype ", tf::DataTypeString(dtype),
                       ", but must be float32, float64, float16 or bfloat16."));
    }
  }
  return absl::OkStatus();
}

}  // namespace fusedopt
