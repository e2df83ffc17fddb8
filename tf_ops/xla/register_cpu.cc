#include "tf_ops/cpu/engine.h"
#include "tf_ops/xla/call.h"
#include "tf_ops/xla/lowering.h"

[[maybe_unused]] static const bool registered = fusedopt::custom_call::Register(
    {"XLA_CPU_JIT", "Host", fusedopt_cpu_handler, fusedopt::cpu::ScratchBytes});
