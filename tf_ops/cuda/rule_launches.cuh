// What each rule's own translation unit gives the engine.
#ifndef FUSEDOPT_TF_OPS_CUDA_RULE_LAUNCHES_CUH_
#define FUSEDOPT_TF_OPS_CUDA_RULE_LAUNCHES_CUH_

#include "tf_ops/core/step/step.h"
#include "tf_ops/cuda/alarm.cuh"
#include "tf_ops/cuda/launcher.cuh"

namespace fusedopt::cuda {

struct RuleLaunches {
  int64_t (*scratch_bytes)(const Step&);
  void (*run)(const Step&, void* scratch, Alarm*, Launcher&);
};

template <template <typename> class Rule>
RuleLaunches LaunchesOf(Format format);

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_RULE_LAUNCHES_CUH_
