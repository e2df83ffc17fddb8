#include "tf_ops/core/validate.h"

#include <algorithm>
#include <charconv>
#include <sstream>

namespace fusedopt {
namespace {

using Fault = std::optional<std::string>;

// The gradient is multiplied by the reciprocal, which has to be a normal float32.
constexpr Hyperparameter kGradScale = {"grad_scale", {1e-37, 1e37, "in [1e-37, 1e37]"}};

std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << kDTypeNames[static_cast<int>(dtype)];
}

std::ostream& operator<<(std::ostream& out, Span<int64_t> shape) {
  out << '[';
  for (int64_t i = 0; i < shape.size; ++i) out << (i ? "," : "") << shape[i];
  return out << ']';
}

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// With all its digits, or a value just outside a range would read as the bound itself.
std::string Exactly(double value) {
  char digits[32];
  return {digits, std::to_chars(digits, digits + sizeof(digits), value).ptr};
}

Fault CheckFormat(Format format) {
  if (IndexOf(format) >= 0) return {};
  std::string allowed;
  for (const Format& known : kFormats) {
    if (known.weight == format.weight) allowed += Text(allowed.empty() ? "" : " or ", known.slot);
  }
  return Text("Tslot is ", format.slot, ", but ", format.weight, " variables take ", allowed,
              " slots.");
}

Fault CheckList(const Step& step, const char* name, Span<Buffer> list, DType dtype,
                const char* dtype_attr) {
  if (list.size != step.var.size) {
    return Text(name, " has ", list.size, " tensors, but var has ", step.var.size, ".");
  }
  for (int64_t i = 0; i < list.size; ++i) {
    const int64_t at = step.Position(i);
    if (list[i].dtype != dtype) {
      return Text(name, "[", at, "] has dtype ", list[i].dtype, ", but ", dtype_attr, " is ", dtype,
                  ".");
    }
    const Span<int64_t> shape = list[i].shape, wanted = step.var[i].shape;
    if (!std::equal(shape.begin(), shape.end(), wanted.begin(), wanted.end())) {
      return Text(name, "[", at, "] has shape ", shape, ", but var[", at, "] has shape ", wanted,
                  ".");
    }
  }
  return {};
}

Fault CheckTensors(const Step& step) {
  const Signature& signature = *step.op->signature;
  if (!step.positions.empty() && step.positions.size != step.var.size) {
    return Text("positions has ", step.positions.size, " values, but var has ", step.var.size, ".");
  }
  if (Fault f = CheckList(step, "var", step.var, step.format.weight, "grad's dtype")) return f;
  if (Fault f = CheckList(step, "grad", step.grad, step.format.weight, "T")) return f;
  if (Fault f = CheckFormat(step.format)) return f;
  for (int k = 0; k < kMaxSlots; ++k) {
    if (k >= signature.required_slots && step.slots[k].empty()) continue;
    if (Fault f = CheckList(step, signature.slots[k], step.slots[k], step.format.slot, "Tslot")) {
      return f;
    }
  }
  return {};
}

// An optional input holds one value or, where `count` is not 1, `count` of them.
Fault CheckScalarShape(const char* name, Span<Buffer> input, int64_t count) {
  if (input.empty()) return {};
  if (input.size > 1) return Text(name, " is a list of ", input.size, " tensors; give 0 or 1.");
  if (input[0].shape.size <= 1 && (input[0].size == 1 || input[0].size == count)) return {};
  return Text(name, " has shape ", input[0].shape, ", but must have shape [] or [", count, "].");
}

Fault CheckValues(const Step& step, const Hyperparameter& spec, Span<Buffer> input) {
  for (int64_t i = 0; !input.empty() && i < input[0].size; ++i) {
    const double value = ValueAt(input[0], i);
    if (value >= spec.range.least && value <= spec.range.most) continue;
    return Text(spec.name, input[0].shape.empty() ? "" : Text("[", step.Position(i), "]"), " is ",
                Exactly(value), ", but must be ", spec.range.text, ".");
  }
  return {};
}

Fault CheckScalars(const Step& step) {
  const Hyperparameter* specs = step.op->signature->hyperparameters;
  for (int k = 0; k < kMaxHyperparameters && specs[k].name; ++k) {
    const Span<Buffer> input = step.hyperparameters[k];
    const int other = specs[k].instead_of;
    if (other >= 0 && input.empty() == step.hyperparameters[other].empty()) {
      return Text("give exactly one of ", specs[other].name, " and ", specs[k].name, ".");
    }
    if (Fault f = CheckScalarShape(specs[k].name, input, step.var.size)) return f;
    if (Fault f = CheckValues(step, specs[k], input)) return f;
  }
  if (Fault f = CheckScalarShape("found_inf", step.found_inf, 1)) return f;
  if (Fault f = CheckScalarShape(kGradScale.name, step.grad_scale, step.var.size)) return f;
  // A scale that comes from the gradients' norm is not finite on the very steps that are skipped.
  return step.Skipped() ? Fault() : CheckValues(step, kGradScale, step.grad_scale);
}

}  // namespace

std::optional<std::string> Validate(const Step& step) {
  Fault fault = CheckTensors(step);
  if (!fault) fault = CheckScalars(step);
  return fault ? Text(step.op->name, ": ", *fault) : Fault();
}

}  // namespace fusedopt
