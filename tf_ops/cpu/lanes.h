// Moves elements between memory, in any storage type, and the vectors that rules compute on.
#ifndef FUSEDOPT_TF_OPS_CPU_LANES_H_
#define FUSEDOPT_TF_OPS_CPU_LANES_H_

#include <type_traits>

#include "tf_ops/core/formats.h"
#include "tf_ops/cpu/simd.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {

template <typename T>
struct VectorTypes {
  using Lanes = Floats;
  using Stored = Shorts;
};
template <>
struct VectorTypes<float> {
  using Lanes = Floats;
  using Stored = Floats;
};
template <>
struct VectorTypes<double> {
  using Lanes = Doubles;
  using Stored = Doubles;
};

template <typename T>
using LanesOf = typename VectorTypes<T>::Lanes;

template <typename T>
inline constexpr int kWidth = kVectorBytes / sizeof(RealOf<T>);

// Reads `count` elements, from any alignment. The other lanes are zero.
template <typename T>
FUSEDOPT_INLINE LanesOf<T> Load(const T* from, int count) {
  typename VectorTypes<T>::Stored stored = {};
  __builtin_memcpy(&stored, from, count * sizeof(T));
  if constexpr (std::is_same_v<T, Float16>) {
    return FromFloat16(stored);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return (Floats)(Extend(stored) << 16);
  } else {
    return stored;
  }
}

// Writes the first `count` lanes, rounded to the nearest T.
template <typename T>
FUSEDOPT_INLINE void Store(LanesOf<T> lanes, T* to, int count) {
  typename VectorTypes<T>::Stored stored;
  if constexpr (std::is_same_v<T, Float16>) {
    stored = ToFloat16(lanes);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    stored = Pack(RoundToBfloat16((Words)lanes));
  } else {
    stored = lanes;
  }
  __builtin_memcpy(to, &stored, count * sizeof(T));
}

// Adds the square of each lane to one double of `sums`. In double, the square of a float32 can
// neither overflow nor vanish.
FUSEDOPT_INLINE void AddSquares(Doubles x, Doubles* sums) { sums[0] += x * x; }
FUSEDOPT_INLINE void AddSquares(Floats x, Doubles* sums) {
  AddSquares(LowHalf(x), sums);
  AddSquares(HighHalf(x), sums + 1);
}

}  // namespace fusedopt::cpu::FUSEDOPT_ISA

#endif  // FUSEDOPT_TF_OPS_CPU_LANES_H_
