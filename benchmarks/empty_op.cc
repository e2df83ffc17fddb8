// An op that takes what AdamW takes and does nothing: it times TensorFlow's own cost of a call.
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace {

class Empty : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;
  void Compute(tensorflow::OpKernelContext*) override {}
};

REGISTER_OP("Benchmark>Empty")
    .Input("variables: M * resource")
    .Input("grad: N * float")
    .Attr("M: int")
    .Attr("N: int")
    .SetIsStateful();
REGISTER_KERNEL_BUILDER(Name("Benchmark>Empty").Device(tensorflow::DEVICE_CPU), Empty);

}  // namespace
