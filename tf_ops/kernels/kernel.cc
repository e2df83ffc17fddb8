#include "tf_ops/kernels/kernel.h"

#include <utility>
#include <vector>

#include "tf_ops/kernels/variables.h"

namespace fusedopt {
namespace {

namespace tf = ::tensorflow;

// One buffer for each tensor. Their shapes point into `dimensions`.
std::vector<Buffer> ToBuffers(const std::vector<const tf::Tensor*>& tensors,
                              std::vector<int64_t>& dimensions) {
  size_t total_rank = 0;
  for (const tf::Tensor* tensor : tensors) total_rank += tensor->dims();
  dimensions.resize(total_rank);
  int64_t* shape = dimensions.data();
  std::vector<Buffer> buffers;
  buffers.reserve(tensors.size());
  for (const tf::Tensor* tensor : tensors) {
    const int rank = tensor->dims();
    buffers.push_back(
        {tensor->data(), ToDType(tensor->dtype()), {shape, rank}, tensor->NumElements()});
    for (int d = 0; d < rank; ++d) *shape++ = tensor->dim_size(d);
  }
  return buffers;
}

// The buffers' shapes point into `outputs`.
absl::Status Allocate(tf::OpKernelContext* context, const std::vector<Output>& outputs,
                      std::vector<Buffer>& buffers) {
  for (const Output& output : outputs) {
    tf::TensorShape shape;
    tf::Tensor* tensor;
    TF_RETURN_IF_ERROR(tf::TensorShape::BuildTensorShape(output.shape, &shape));
    TF_RETURN_IF_ERROR(context->allocate_output(buffers.size(), shape, &tensor));
    buffers.push_back({tensor->data(), output.dtype, SpanOf(output.shape), shape.num_elements()});
  }
  return absl::OkStatus();
}

}  // namespace

Kernel::Kernel(tf::OpKernelConstruction* context, Memory memory)
    : OpKernel(context), memory_(memory) {
  OP_REQUIRES_OK(context, node_.Read(context->def()));
}

void Kernel::Compute(tf::OpKernelContext* context) {
  const int variable_count = node_.variable_count();
  LockedVariables variables;
  OP_REQUIRES_OK(context, variables.Lock(context, node_));

  std::vector<const tf::Tensor*> tensors(context->num_inputs());
  for (int i = 0; i < context->num_inputs(); ++i) {
    tensors[i] = i < variable_count ? &variables.tensor(i) : &context->input(node_.InputAt(i));
  }
  std::vector<int64_t> dimensions;
  std::vector<Buffer> inputs = ToBuffers(tensors, dimensions), outputs;
  const Call call = node_.CallOn(inputs);
  OP_REQUIRES_OK(context, node_.Validate(call, memory_));
  const std::vector<Output> wanted = node_.op().Outputs(call);
  OP_REQUIRES_OK(context, Allocate(context, wanted, outputs));

  for (int i = 0; i < variable_count && !node_.check_only(); ++i) {
    OP_REQUIRES_OK(context, Unshare(context, variables.tensor(i)));
    inputs[i].data = variables.tensor(i).data();
  }
  const Job job =
      node_.check_only() ? Zeroing{SpanOf(outputs)} : node_.op().Describe(call, SpanOf(outputs));
  tf::Tensor scratch;
  OP_REQUIRES_OK(context, context->allocate_temp(tf::DT_UINT8, {ScratchBytes(job)}, &scratch));
  OP_REQUIRES_OK(context, ToStatus(Run(context, job, scratch.data())));
}

absl::Status Kernel::ToStatus(const Fault& fault) const {
  return fault ? node_.Error(absl::StatusCode::kInternal, *fault) : absl::OkStatus();
}

// Reading a variable shares its buffer, and the value that was read must not change afterwards.
absl::Status Kernel::Unshare(tf::OpKernelContext* context, tf::Tensor& tensor) const {
  if (tensor.NumElements() == 0 || tensor.RefCountIsOne()) return absl::OkStatus();
  tf::AllocatorAttributes attributes;
  attributes.set_gpu_compatible(true);
  attributes.set_nic_compatible(true);
  tf::Tensor own;
  TF_RETURN_IF_ERROR(context->allocate_temp(tensor.dtype(), tensor.shape(), &own, attributes));
  TF_RETURN_IF_ERROR(ToStatus(Copy(context, own.data(), tensor.data(), tensor.TotalBytes())));
  tensor = std::move(own);
  return absl::OkStatus();
}

}  // namespace fusedopt
