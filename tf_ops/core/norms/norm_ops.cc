#include "tf_ops/core/norms/norm_ops.h"

#include <algorithm>

#include "tf_ops/core/positions.h"
#include "tf_ops/core/text.h"

namespace fusedopt {
namespace {

enum { kTensors, kOrder };   // Lists.
enum { kDType, kKeepDims };  // Options.

DType ResultDType(const Call& call) { return static_cast<DType>(call.options[kDType]); }
const double* Order(const Call& call) { return static_cast<double*>(call.lists[kOrder][0].data); }

Fault CheckOrder(const Call& call, Memory memory) {
  if (Fault f = CheckScalar("ord", call.lists[kOrder], DType::kFloat64)) return f;
  if (memory == Memory::kHost && std::isnan(*Order(call))) return "ord is NaN.";
  return IsFloat(ResultDType(call)) ? Fault() : "dtype must be a floating-point type.";
}

// What is wrong with a tensor, in words that follow its name.
Fault CheckTensor(const Call& call, const Buffer& x, bool over_nothing, Memory memory) {
  const DType result = ResultDType(call);
  if (!IsFloat(x.dtype) || (result != x.dtype && BytesOf(result) <= BytesOf(x.dtype))) {
    return Text(" has dtype ", x.dtype, ", which dtype=", result, " cannot hold.");
  }
  if (!over_nothing || memory != Memory::kHost) return {};
  const double order = *Order(call);
  if (order >= 0 && order < kInfinity) return {};
  return Text(" has shape ", x.shape, ", but a norm of order ", order, " needs an element.");
}

class VectorNorm : public Op {
 public:
  VectorNorm() : Op({"VectorNorm", {"x", "ord"}, {{"dtype"}, {"keepdims"}}, "axis"}) {}

  Fault Validate(const Call& call, Memory memory) const override {
    if (call.lists[kTensors].size != 1) return "x must be one tensor.";
    if (Fault f = CheckOrder(call, memory)) return f;
    const Buffer& x = call.lists[kTensors][0];
    std::vector<bool> reduced;
    if (Fault f = ReducedAxes(call.integers, x.shape.size, reduced)) return f;
    bool over_nothing = false;
    for (int64_t d = 0; d < x.shape.size; ++d) over_nothing |= reduced[d] && x.shape[d] == 0;
    const Fault fault = CheckTensor(call, x, over_nothing, memory);
    return fault ? "x" + *fault : fault;
  }

  std::vector<Output> Outputs(const Call& call) const override {
    const Span<int64_t> shape = call.lists[kTensors][0].shape;
    const std::vector<bool> reduced = Reduced(call);
    Output output = {ResultDType(call), {}};
    for (int64_t d = 0; d < shape.size; ++d) {
      if (!reduced[d] || call.options[kKeepDims]) output.shape.push_back(reduced[d] ? 1 : shape[d]);
    }
    return {output};
  }

  Job Describe(const Call& call, Span<Buffer> outputs) const override {
    Norms norms(Order(call));
    norms.Add(call.lists[kTensors][0], Reduced(call), outputs[0].data, outputs[0].dtype);
    return norms;
  }

 private:
  static std::vector<bool> Reduced(const Call& call) {
    std::vector<bool> reduced;
    ReducedAxes(call.integers, call.lists[kTensors][0].shape.size, reduced);
    return reduced;
  }
};

class ForeachNorm : public Op {
 public:
  ForeachNorm()
      : Op({"ForeachNorm", {"tensors", "ord"}, {{"dtype"}}, "positions", /*tensor_lists=*/1}) {}

  Fault Validate(const Call& call, Memory memory) const override {
    if (Fault f = CheckOrder(call, memory)) return f;
    if (Fault f = CheckPositions(call.integers, "tensors", call.lists[kTensors])) return f;
    for (int64_t i = 0; i < call.lists[kTensors].size; ++i) {
      const Buffer& x = call.lists[kTensors][i];
      if (Fault f = CheckTensor(call, x, x.size == 0, memory)) {
        return Text("tensors[", PositionOf(i, call.integers), "]", *f);
      }
    }
    return {};
  }

  std::vector<Output> Outputs(const Call& call) const override {
    return {{ResultDType(call), {call.lists[kTensors].size}}};
  }

  Job Describe(const Call& call, Span<Buffer> outputs) const override {
    Norms norms(Order(call));
    const DType dtype = outputs[0].dtype;
    const std::vector<bool> all = {true};
    for (int64_t i = 0; i < call.lists[kTensors].size; ++i) {
      Buffer flat = call.lists[kTensors][i];
      flat.shape = {&flat.size, 1};
      // XLA asks how much scratch memory a job needs before there is any output.
      char* const data = static_cast<char*>(outputs[0].data);
      norms.Add(flat, all, data ? data + i * BytesOf(dtype) : data, dtype);
    }
    return norms;
  }
};

}  // namespace

Fault ReducedAxes(Span<int64_t> axis, int64_t rank, std::vector<bool>& reduced) {
  const int64_t count = std::max<int64_t>(rank, 1);  // As in PyTorch, a scalar has an axis 0.
  reduced.assign(count, axis.empty());
  for (const int64_t given : axis) {
    if (given < -count || given >= count) {
      return Text("axis holds ", given, ", but x has rank ", rank, ".");
    }
    const int64_t d = given < 0 ? given + count : given;
    if (reduced[d]) return Text("axis is ", axis, ", which names axis ", d, " twice.");
    reduced[d] = true;
  }
  return {};
}

std::unique_ptr<Op> NewVectorNorm() { return std::make_unique<VectorNorm>(); }
std::unique_ptr<Op> NewForeachNorm() { return std::make_unique<ForeachNorm>(); }

}  // namespace fusedopt
