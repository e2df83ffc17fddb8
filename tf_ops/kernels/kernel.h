#ifndef FUSEDOPT_TF_OPS_KERNELS_KERNEL_H_
#define FUSEDOPT_TF_OPS_KERNELS_KERNEL_H_

#include <cstdint>

#include "tensorflow/core/framework/op_kernel.h"
#include "tf_ops/core/job.h"
#include "tf_ops/kernels/node.h"

namespace fusedopt {

// The part of a kernel that is the same for every op and device: lock the variables, validate the
// call, give each variable a buffer of its own to be written, and allocate the outputs.
class Kernel : public tensorflow::OpKernel {
 public:
  Kernel(tensorflow::OpKernelConstruction* context, Memory memory);

  void Compute(tensorflow::OpKernelContext* context) final;

 private:
  virtual Fault Copy(tensorflow::OpKernelContext* context, void* to, const void* from,
                     int64_t bytes) const = 0;
  virtual int64_t ScratchBytes(const Job& job) const = 0;
  virtual Fault Run(tensorflow::OpKernelContext* context, const Job& job, void* scratch) const = 0;

  absl::Status ToStatus(const Fault& fault) const;
  absl::Status Unshare(tensorflow::OpKernelContext* context, tensorflow::Tensor& tensor) const;

  const Memory memory_;
  Node node_;
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_KERNELS_KERNEL_H_
