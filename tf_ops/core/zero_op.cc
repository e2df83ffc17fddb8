#include "tf_ops/core/zero_op.h"

#include "tf_ops/core/positions.h"

namespace fusedopt {
namespace {

class ForeachZero : public Op {
 public:
  ForeachZero()
      : Op({"ForeachZero",
            {"variables"},
            {},
            "positions",
            /*tensor_lists=*/1,
            {{DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBfloat16, DType::kInt8,
              DType::kInt16, DType::kInt32, DType::kInt64}}}) {}

  Fault Validate(const Call& call, Memory) const override {
    return CheckPositions(call.integers, "variables", call.lists[0]);
  }
  std::vector<Output> Outputs(const Call&) const override { return {}; }
  Job Describe(const Call& call, Span<Buffer>) const override { return Zeroing{call.lists[0]}; }
};

}  // namespace

std::unique_ptr<Op> NewForeachZero() { return std::make_unique<ForeachZero>(); }

}  // namespace fusedopt
