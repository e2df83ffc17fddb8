// The optimizer ops on DEVICE_CPU: StepKernel with the CPU engine and TensorFlow's thread pool.
#include <cstring>

#include "tensorflow/core/platform/threadpool.h"
#include "tf_ops/cpu/engine.h"
#include "tf_ops/cpu/instruction_set.h"
#include "tf_ops/kernels/step_kernel.h"

namespace fusedopt {
namespace {

namespace tf = ::tensorflow;

class IntraOpThreads : public cpu::Threads {
 public:
  explicit IntraOpThreads(tf::OpKernelContext* context)
      : pool_(*context->device()->tensorflow_cpu_worker_threads()) {}

  int Count() const override { return pool_.num_threads; }

  void ForkJoin(int times, const std::function<void()>& work) const override {
    pool_.workers->ParallelFor(times, tf::thread::ThreadPool::SchedulingParams::Fixed(1),
                               [&](int64_t, int64_t) { work(); });
  }

 private:
  const tf::DeviceBase::CpuWorkerThreads& pool_;
};

template <const Op& kOp>
class CpuKernel : public StepKernel {
 public:
  explicit CpuKernel(tf::OpKernelConstruction* context) : StepKernel(context, kOp) {
    const std::string& error = cpu::ChosenInstructionSet().error;
    OP_REQUIRES(context, error.empty(), absl::InvalidArgumentError(error));
  }

 private:
  absl::Status Copy(tf::OpKernelContext*, const tf::Tensor& from, tf::Tensor& to) const override {
    std::memcpy(to.data(), from.data(), from.TotalBytes());
    return absl::OkStatus();
  }

  absl::Status Run(tf::OpKernelContext* context, const Step& step) const override {
    tf::Tensor scratch;
    TF_RETURN_IF_ERROR(context->allocate_temp(tf::DT_UINT8, {cpu::ScratchBytes(step)}, &scratch));
    cpu::Run(step, *cpu::ChosenInstructionSet().instruction_set.loops, IntraOpThreads(context),
             scratch.data());
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("Fusedopt>FusedAdamW").Device(tf::DEVICE_CPU), CpuKernel<kFusedAdamW>);
REGISTER_KERNEL_BUILDER(Name("Fusedopt>ApplyAdam").Device(tf::DEVICE_CPU), CpuKernel<kApplyAdam>);
REGISTER_KERNEL_BUILDER(Name("Fusedopt>ApplyLars").Device(tf::DEVICE_CPU), CpuKernel<kApplyLars>);

}  // namespace

// For fusedopt.instruction_set(). The name is null exactly when the error is not empty.
extern "C" const char* fusedopt_instruction_set() {
  return cpu::ChosenInstructionSet().instruction_set.name;
}
extern "C" const char* fusedopt_instruction_set_error() {
  return cpu::ChosenInstructionSet().error.c_str();
}

}  // namespace fusedopt
