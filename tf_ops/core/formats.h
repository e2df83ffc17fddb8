// How weights and optimizer state are stored.
#ifndef FUSEDOPT_TF_OPS_CORE_FORMATS_H_
#define FUSEDOPT_TF_OPS_CORE_FORMATS_H_

#include <cstdint>
#include <type_traits>

#include "tf_ops/core/arithmetic.h"

namespace fusedopt {

// Only the first four are computed on.
enum class DType { kFloat32, kFloat64, kFloat16, kBfloat16, kInt64, kBool, kInt32, kInt16, kInt8 };
inline constexpr int kFloatCount = 4;
inline constexpr const char* kDTypeNames[] = {"float32", "float64", "float16", "bfloat16", "int64",
                                              "bool",    "int32",   "int16",   "int8"};

constexpr int BytesOf(DType dtype) {
  constexpr int kBytes[] = {4, 8, 2, 2, 8, 1, 4, 2, 1};
  return kBytes[static_cast<int>(dtype)];
}

constexpr bool IsFloat(DType dtype) { return static_cast<unsigned>(dtype) < kFloatCount; }

enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};
enum class TopByte : uint8_t {};  // A float32's, as a Bfloat16 is its top two.

// The type in which values stored as `T` are computed.
template <typename T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr DType RealDType(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// A gradient has its weight's type. A moving average and an accumulator have the type that the
// weight is computed in.
struct Format {
  DType weight;
  DType slot;
  int remainder_bytes = 0;  // Of each bfloat16 weight's, if it has one: see codecs/codecs.h.

  // See codecs/blocks.h.
  FUSEDOPT_INLINE bool HasBlocks() const { return slot == DType::kInt8; }
  FUSEDOPT_INLINE Format Decoded() const {
    return {weight, HasBlocks() ? DType::kFloat32 : slot, remainder_bytes};
  }
};

inline constexpr Format kFormats[] = {
    {DType::kFloat32, DType::kFloat32},  {DType::kFloat64, DType::kFloat64},
    {DType::kFloat16, DType::kFloat16},  {DType::kBfloat16, DType::kBfloat16},
    {DType::kFloat16, DType::kFloat32},  {DType::kBfloat16, DType::kFloat32},
    {DType::kFloat32, DType::kBfloat16}, {DType::kFloat16, DType::kBfloat16},
    {DType::kFloat32, DType::kInt8},     {DType::kFloat16, DType::kInt8},
    {DType::kBfloat16, DType::kInt8},
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_FORMATS_H_
