// The ops on DEVICE_CPU: Kernel with the CPU engine and TensorFlow's thread pool.
#include <cstring>

#include "tensorflow/core/platform/threadpool.h"
#include "tf_ops/cpu/engine.h"
#include "tf_ops/cpu/instruction_set.h"
#include "tf_ops/kernels/kernel.h"
#include "tf_ops/versions.h"

namespace fusedopt {
namespace {

namespace tf = ::tensorflow;

class IntraOpThreads : public cpu::Threads {
 public:
  explicit IntraOpThreads(tf::OpKernelContext* context)
      : pool_(*context->device()->tensorflow_cpu_worker_threads()) {}

  int Count() const override { return pool_.num_threads; }

  void ForkJoin(int times, const std::function<void()>& work) const override {
    pool_.workers->ParallelFor(times, OneAtATime<tf::thread::ThreadPool>(0),
                               [&](int64_t, int64_t) { work(); });
  }

 private:
  const tf::DeviceBase::CpuWorkerThreads& pool_;
};

class CpuKernel : public Kernel {
 public:
  explicit CpuKernel(tf::OpKernelConstruction* context) : Kernel(context, Memory::kHost) {
    const std::string& error = cpu::ChosenInstructionSet().error;
    OP_REQUIRES(context, error.empty(), absl::InvalidArgumentError(error));
  }

 private:
  Fault Copy(tf::OpKernelContext*, void* to, const void* from, int64_t bytes) const override {
    std::memcpy(to, from, bytes);
    return {};
  }

  int64_t ScratchBytes(const Job& job) const override { return cpu::ScratchBytes(job); }

  Fault Run(tf::OpKernelContext* context, const Job& job, void* scratch) const override {
    cpu::Run(job, *cpu::ChosenInstructionSet().instruction_set.loops, IntraOpThreads(context),
             scratch);
    return {};
  }
};

[[maybe_unused]] const bool registered = RegisterKernels(
    "CPU", [](tf::OpKernelConstruction* context) { return new CpuKernel(context); });

}  // namespace

// For fusedopt.instruction_set(). The name is null exactly when the error is not empty.
extern "C" const char* fusedopt_instruction_set() {
  return cpu::ChosenInstructionSet().instruction_set.name;
}
extern "C" const char* fusedopt_instruction_set_error() {
  return cpu::ChosenInstructionSet().error.c_str();
}

}  // namespace fusedopt
