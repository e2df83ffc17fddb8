#include "tf_ops/cuda/engine.h"
#include "tf_ops/xla/call.h"
#include "tf_ops/xla/lowering.h"

[[maybe_unused]] static const bool registered = fusedopt::custom_call::Register(
    {"XLA_GPU_JIT", "CUDA", fusedopt_gpu_handler, fusedopt::cuda::ScratchBytes});
