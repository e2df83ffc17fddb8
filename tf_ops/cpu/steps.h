// The CPU engine's schedule for a rule.
#ifndef FUSEDOPT_TF_OPS_CPU_STEPS_H_
#define FUSEDOPT_TF_OPS_CPU_STEPS_H_

#include <cstdint>

#include "tf_ops/core/step/step.h"
#include "tf_ops/cpu/loops.h"
#include "tf_ops/cpu/threads.h"

namespace fusedopt::cpu {

int64_t StepScratchBytes(const Step& step);
void RunStep(const Step& step, const LoopTable& table, const Threads& threads, void* scratch);

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_TF_OPS_CPU_STEPS_H_
