// How the host hears of a step that was skipped for a value out of range, without waiting for the
// GPU: the kernel leaves a note in host memory, which costs nothing while all is well.
#ifndef FUSEDOPT_TF_OPS_CUDA_ALARM_CUH_
#define FUSEDOPT_TF_OPS_CUDA_ALARM_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "tf_ops/core/step/scalar_inputs.h"

namespace fusedopt::cuda {

// The GPU fills it in only while it is not raised, and only the host lowers it.
struct Alarm {
  int is_raised;
  const char *name, *range;
  double value;
};

__device__ inline void Raise(volatile Alarm& alarm, const ScalarInputs& inputs) {
  if (alarm.is_raised) return;
  int64_t position = 0;
  while (inputs.InRange(position)) ++position;
  const auto note = [&](const ScalarInput& input) {
    if (input.InRange(position)) return;
    alarm.name = input.name;
    alarm.range = input.range.text;
    alarm.value = input.At(position);
  };
  for (const ScalarInput& input : inputs.hyperparameters) note(input);
  __threadfence_system();
  alarm.is_raised = 1;
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_ALARM_CUH_
