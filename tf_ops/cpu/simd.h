// The few operations that the compiler's vector extensions lack, for the instruction set that this
// translation unit is compiled for. No other file uses vector intrinsics.
#ifndef FUSEDOPT_TF_OPS_CPU_SIMD_H_
#define FUSEDOPT_TF_OPS_CPU_SIMD_H_

#include <cstdint>

#include "tf_ops/core/arithmetic.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__AVX2__)
#include <immintrin.h>
#else
#include <emmintrin.h>
#endif

namespace fusedopt::cpu::FUSEDOPT_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

// Few processors still have only SSE2.
#if defined(__AVX2__) || defined(__aarch64__)
inline constexpr bool kIsCurrentInstructionSet = true;
#else
inline constexpr bool kIsCurrentInstructionSet = false;
#endif

// A C-style cast between two of these that have the same size keeps the bits.
typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));
typedef int64_t Longs __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Shorts __attribute__((vector_size(kVectorBytes / 2)));

#if defined(__AVX512F__)

FUSEDOPT_INLINE Floats Root(Floats x) { return _mm512_sqrt_ps(x); }
FUSEDOPT_INLINE Doubles Root(Doubles x) { return _mm512_sqrt_pd(x); }
FUSEDOPT_INLINE Doubles LowHalf(Floats x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
FUSEDOPT_INLINE Doubles HighHalf(Floats x) {
  return _mm512_cvtps_pd((__m256)_mm512_extractf64x4_pd((__m512d)x, 1));
}
FUSEDOPT_INLINE Doubles AddExactSquare(Doubles sum, Doubles x) {
  return _mm512_fmadd_pd(x, x, sum);
}
FUSEDOPT_INLINE Words Extend(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
FUSEDOPT_INLINE Shorts Pack(Words x) { return (Shorts)_mm512_cvtepi32_epi16((__m512i)x); }
FUSEDOPT_INLINE Floats FromFloat16(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
FUSEDOPT_INLINE Shorts ToFloat16(Floats x) {
  return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#elif defined(__AVX2__)

FUSEDOPT_INLINE Floats Root(Floats x) { return _mm256_sqrt_ps(x); }
FUSEDOPT_INLINE Doubles Root(Doubles x) { return _mm256_sqrt_pd(x); }
FUSEDOPT_INLINE Doubles LowHalf(Floats x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
FUSEDOPT_INLINE Doubles HighHalf(Floats x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
FUSEDOPT_INLINE Doubles AddExactSquare(Doubles sum, Doubles x) {
  return _mm256_fmadd_pd(x, x, sum);
}
FUSEDOPT_INLINE Words Extend(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
FUSEDOPT_INLINE Shorts Pack(Words x) {
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                                  _mm256_extracti128_si256((__m256i)x, 1));
}
FUSEDOPT_INLINE Floats FromFloat16(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
FUSEDOPT_INLINE Shorts ToFloat16(Floats x) {
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}

#elif defined(__aarch64__)

FUSEDOPT_INLINE Floats Root(Floats x) { return (Floats)vsqrtq_f32((float32x4_t)x); }
FUSEDOPT_INLINE Doubles Root(Doubles x) { return (Doubles)vsqrtq_f64((float64x2_t)x); }
FUSEDOPT_INLINE Doubles LowHalf(Floats x) {
  return (Doubles)vcvt_f64_f32(vget_low_f32((float32x4_t)x));
}
FUSEDOPT_INLINE Doubles HighHalf(Floats x) { return (Doubles)vcvt_high_f64_f32((float32x4_t)x); }
FUSEDOPT_INLINE Doubles AddExactSquare(Doubles sum, Doubles x) {
  return (Doubles)vfmaq_f64((float64x2_t)sum, (float64x2_t)x, (float64x2_t)x);
}
FUSEDOPT_INLINE Words Extend(Shorts x) { return (Words)vmovl_u16((uint16x4_t)x); }
FUSEDOPT_INLINE Shorts Pack(Words x) { return (Shorts)vmovn_u32((uint32x4_t)x); }
FUSEDOPT_INLINE Floats FromFloat16(Shorts x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
FUSEDOPT_INLINE Shorts ToFloat16(Floats x) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }

#else  // SSE2

FUSEDOPT_INLINE Floats Root(Floats x) { return _mm_sqrt_ps(x); }
FUSEDOPT_INLINE Doubles Root(Doubles x) { return _mm_sqrt_pd(x); }
FUSEDOPT_INLINE Doubles LowHalf(Floats x) { return _mm_cvtps_pd(x); }
FUSEDOPT_INLINE Doubles HighHalf(Floats x) { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); }
FUSEDOPT_INLINE Doubles AddExactSquare(Doubles sum, Doubles x) { return sum + x * x; }
FUSEDOPT_INLINE Words Extend(Shorts x) { return __builtin_convertvector(x, Words); }
FUSEDOPT_INLINE Shorts Pack(Words x) { return __builtin_convertvector(x, Shorts); }

// SSE2 has no float16 instructions. These two never pass through a float32 denormal, which the
// engine would flush.
inline constexpr uint32_t kBiasDifference = (127 - 15) << 23;

FUSEDOPT_INLINE Floats FromFloat16(Shorts x) {
  const Words bits = Extend(x), magnitude = bits & 0x7fffu;
  const Words normal = (magnitude << 13) + kBiasDifference;
  const Words special = (magnitude << 13) | 0x7f800000u;
  const Words denormal = (Words)(_mm_cvtepi32_ps((__m128i)magnitude) * 0x1p-24f);
  const Words result = magnitude < 0x400u ? denormal : magnitude < 0x7c00u ? normal : special;
  return (Floats)(result | (bits & 0x8000u) << 16);
}

FUSEDOPT_INLINE Shorts ToFloat16(Floats x) {
  const Words bits = (Words)x, magnitude = bits & 0x7fffffffu;
  const Floats size = (Floats)magnitude;
  const Words normal = (magnitude - kBiasDifference + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  const Words special = size == size ? Words{} + 0x7c00u : Words{} + 0x7e00u;
  const Words denormal = (Words)_mm_cvtps_epi32(size * 0x1p24f);
  const Words result = size < 0x1p-14f ? denormal : size < 0x1p16f ? normal : special;
  return Pack(result | (bits >> 16 & 0x8000u));
}

#endif

// Pack(a) and then Pack(b).
FUSEDOPT_INLINE Words PackBoth(Words a, Words b) {
#if defined(__AVX512F__)
  const __m512i in_turns = _mm512_packus_epi32((__m512i)a, (__m512i)b);
  return (Words)_mm512_permutexvar_epi64(__m512i{0, 2, 4, 6, 1, 3, 5, 7}, in_turns);
#elif defined(__AVX2__)
  return (Words)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)a, (__m256i)b), 0xd8);
#else
  const Shorts halves[] = {Pack(a), Pack(b)};
  return __builtin_bit_cast(Words, halves);
#endif
}

// A byte for each lane.
FUSEDOPT_INLINE Words LoadBytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#else
  return Words{from[0], from[1], from[2], from[3]};
#endif
}

// `x` is as many vectors as have 16 lanes, each below 256.
FUSEDOPT_INLINE void StoreSixteenBytes(const Words* x, uint8_t* to) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)x[0]);
#elif defined(__AVX2__)
  const __m128i bytes = _mm_packus_epi16((__m128i)Pack(x[0]), (__m128i)Pack(x[1]));
#else
  uint8_t bytes[16];
  for (int i = 0; i < 16; ++i) bytes[i] = x[i / 4][i % 4];
#endif
  __builtin_memcpy(to, &bytes, 16);
}

// Zeroes memory without first reading it into cache, as an ordinary store on x86 does. Arm's
// memset does that by itself.
FUSEDOPT_INLINE void ZeroPastCache(char* to, int64_t bytes) {
#if !defined(__aarch64__)
  constexpr int kLine = 64;
  const int64_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  if (bytes > head) {
    __builtin_memset(to, 0, head);
    for (to += head, bytes -= head; bytes >= kLine; to += kLine, bytes -= kLine) {
      for (int i = 0; i < 4; ++i) _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, __m128i{});
    }
    _mm_sfence();
  }
#endif
  __builtin_memset(to, 0, bytes);
}

// Out of line, as unrolled loops call it.
__attribute__((noinline)) static Doubles PowEach(Doubles x, double exponent) {
  for (size_t i = 0; i < sizeof(x) / sizeof(double); ++i) x[i] = pow(x[i], exponent);
  return x;
}

}  // namespace fusedopt::cpu::FUSEDOPT_ISA

namespace fusedopt {

template <>
FUSEDOPT_INLINE cpu::FUSEDOPT_ISA::Floats Sqrt(cpu::FUSEDOPT_ISA::Floats x) {
  return cpu::FUSEDOPT_ISA::Root(x);
}

template <>
FUSEDOPT_INLINE cpu::FUSEDOPT_ISA::Doubles Sqrt(cpu::FUSEDOPT_ISA::Doubles x) {
  return cpu::FUSEDOPT_ISA::Root(x);
}

template <>
FUSEDOPT_INLINE cpu::FUSEDOPT_ISA::Doubles Abs(cpu::FUSEDOPT_ISA::Doubles x) {
  return (cpu::FUSEDOPT_ISA::Doubles)((cpu::FUSEDOPT_ISA::Longs)x & INT64_MAX);
}

template <>
FUSEDOPT_INLINE cpu::FUSEDOPT_ISA::Doubles Pow(cpu::FUSEDOPT_ISA::Doubles base, double exponent) {
  return cpu::FUSEDOPT_ISA::PowEach(base, exponent);
}

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CPU_SIMD_H_
