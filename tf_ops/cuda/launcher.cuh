#ifndef FUSEDOPT_TF_OPS_CUDA_LAUNCHER_CUH_
#define FUSEDOPT_TF_OPS_CUDA_LAUNCHER_CUH_

#include <cuda_runtime.h>

#include <cstdint>

namespace fusedopt::cuda {

// Launches kernels in order, until one fails.
class Launcher {
 public:
  explicit Launcher(void* stream) : stream_(static_cast<cudaStream_t>(stream)) {}

  template <typename... Parameters, typename... Arguments>
  void Launch(void (*kernel)(Parameters...), uint32_t blocks, uint32_t threads,
              const Arguments&... arguments) {
    // A kernel gets 48 KB of shared memory unasked, and may have some of its own.
    if (error_ == cudaSuccess && shared_bytes > 40 << 10) {
      error_ = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 48 << 10);
    }
    if (error_ != cudaSuccess) return;
    cudaLaunchConfig_t config = {};
    config.gridDim.x = blocks;
    config.blockDim.x = threads;
    config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
    config.dynamicSmemBytes = shared_bytes;
    config.stream = stream_;
    error_ = cudaLaunchKernelEx(&config, kernel, arguments...);
    has_launched_ = true;
  }

  int shared_bytes = 0;  // Of dynamic shared memory, for the launches that follow.

  cudaError_t error() const { return error_; }
  bool has_launched() const { return has_launched_; }

 private:
  cudaStream_t stream_;
  cudaError_t error_ = cudaSuccess;
  bool has_launched_ = false;
};

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_LAUNCHER_CUH_
