// Moves runs of elements between memory, in any storage type, and the values that rules compute on.
#ifndef FUSEDOPT_TF_OPS_CUDA_PACKS_CUH_
#define FUSEDOPT_TF_OPS_CUDA_PACKS_CUH_

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "tf_ops/core/bundle.h"
#include "tf_ops/core/codecs/rounding.h"

namespace fusedopt::cuda {

// The widest access that every architecture has. It must be aligned.
inline constexpr int kAccessBytes = 16;

template <typename T>
inline constexpr int kWidth = kAccessBytes / sizeof(T);

__device__ inline bool IsAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kAccessBytes == 0;
}

template <typename T>
__device__ RealOf<T> Widen(T x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(x)));
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return __uint_as_float(static_cast<uint32_t>(x) << 16);
  } else if constexpr (std::is_same_v<T, TopByte>) {
    return __uint_as_float(static_cast<uint32_t>(x) << 24);
  } else {
    return x;
  }
}

template <typename T>
__device__ T Round(RealOf<T> x) {
  if constexpr (std::is_same_v<T, Float16>) {
    return static_cast<T>(__half_as_ushort(__float2half_rn(x)));
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return static_cast<T>(RoundToBfloat16(__float_as_uint(x)));
  } else {
    return x;
  }
}

// An ordinary store, to global or shared memory, in a form that nvcc cannot split.
__device__ inline void StoreWhole(uint4* to, uint4 x) {
#ifdef __CUDA_ARCH__
  asm volatile("st.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
#else
  *to = x;
#endif
}

// Elements [index, index + kCount) of a stream: one from any address, or whole aligned accesses.
template <typename T, int kCount>
struct Pack {
  using Several = std::conditional_t<kCount * sizeof(T) < kAccessBytes, uint64_t, uint4>;
  using Access = std::conditional_t<kCount == 1, T, Several>;
  static constexpr int kAccesses = kCount * sizeof(T) / sizeof(Access);

  T elements[kCount];

  __device__ void Load(const void* stream, int64_t index) {
    const auto* from = reinterpret_cast<const Access*>(static_cast<const T*>(stream) + index);
    Access accesses[kAccesses];
    for (int i = 0; i < kAccesses; ++i) accesses[i] = from[i];
    memcpy(elements, accesses, sizeof(elements));
  }

  __device__ void Store(void* stream, int64_t index) const {
    auto* to = reinterpret_cast<Access*>(static_cast<T*>(stream) + index);
    Access accesses[kAccesses];
    memcpy(accesses, elements, sizeof(elements));
    if constexpr (sizeof(Access) < kAccessBytes) {
      *to = accesses[0];
    } else {
      for (int i = 0; i < kAccesses; ++i) StoreWhole(to + i, accesses[i]);
    }
  }

  __device__ RealOf<T> Get(int i) const { return Widen(elements[i]); }
};

// Where a Pack lies in each of a tensor's streams: see core/codecs/codecs.h.
template <int kCount>
struct Cursor {
  static constexpr bool kTakesAnyAddress = false;

  int64_t index;

  __device__ Cursor From(int64_t origin) const { return {index - origin}; }

  template <typename Real, typename At>
  __device__ auto Gather(At at) const {
    return Bundle<Real, Real, kCount>::Of(at);
  }

  template <typename T>
  __device__ auto Read(const T* stream) const {
    Pack<T, kCount> pack;
    pack.Load(stream, index);
    return Bundle<RealOf<T>, RealOf<T>, kCount>::Of([&](int i) { return pack.Get(i); });
  }

  template <typename Lanes, typename T>
  __device__ void Write(const Lanes& x, T* stream) const {
    Fill(stream, [&](int i) { return Round<T>(x.of[i]); });
  }

  template <typename Lanes, typename Change>
  __device__ Lanes MapBits(const Lanes& x, Change change) const {
    return x.Of([&](uint32_t i) { return __uint_as_float(change(__float_as_uint(x.of[i]), i)); });
  }

  template <typename Lanes, typename T, typename Narrow>
  __device__ void WriteBits(const Lanes& x, T* stream, Narrow narrow) const {
    Fill(stream, [&](uint32_t i) { return static_cast<T>(narrow(__float_as_uint(x.of[i]), i)); });
  }

  template <typename T, typename Make>
  __device__ void Fill(T* stream, Make make) const {
    Pack<T, kCount> pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i) pack.elements[i] = make(i);
    pack.Store(stream, index);
  }
};

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_PACKS_CUH_
