// Moves 8-bit slots to and from float32: see core/codecs/blocks.h.
#ifndef FUSEDOPT_TF_OPS_CPU_BLOCK_LOOPS_H_
#define FUSEDOPT_TF_OPS_CPU_BLOCK_LOOPS_H_

#include <utility>

#include "tf_ops/core/codecs/blocks.h"
#include "tf_ops/cpu/lanes.h"
#include "tf_ops/cpu/loops.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

constexpr int kFloats = kWidth<float>, kVectorsInBlock = kBlockSize / kFloats;

// Each loop takes a block for each lane, so that one vector holds all their scales.
constexpr int kGroupSize = kFloats * kBlockSize;

FUSEDOPT_INLINE int BlocksInGroup(int64_t begin, int64_t end) {
  return end - begin < kGroupSize ? BlockCount(end - begin) : kFloats;
}

template <int kFirst, int... k>
FUSEDOPT_INLINE Words EverySecondLane(Words a, Words b, std::integer_sequence<int, k...>) {
  return Words{a[2 * k + kFirst]..., b[2 * k + kFirst]...};
}

// Over all kFloats vectors, lane i of the result is the largest lane of `vector(i)`.
template <int kCount = kFloats, typename Vector>
FUSEDOPT_INLINE Words LargestOfEach(Vector vector, int first = 0) {
  if constexpr (kCount == 1) {
    return vector(first);
  } else {
    const Words a = LargestOfEach<kCount / 2>(vector, first);
    const Words b = LargestOfEach<kCount / 2>(vector, first + kCount / 2);
    constexpr auto kHalf = std::make_integer_sequence<int, kFloats / 2>();
    return Max(EverySecondLane<0>(a, b, kHalf), EverySecondLane<1>(a, b, kHalf));
  }
}

template <bool kIsSigned>
void DecodeBlocks(Blocks blocks, int64_t begin, int64_t end, float* to) {
  using Code = BlockCode<kIsSigned, Floats>;
  for (int64_t i = begin; i < end; i += kGroupSize) {
    const int count = BlocksInGroup(i, end);
    const uint8_t* const scales = blocks.scales + i / kBlockSize;
    Words bases = {};
    if (count == kFloats) bases = LoadBytes(scales);
    for (int b = 0; count < kFloats && b < count; ++b) bases[b] = scales[b];
    bases = Code::Base(bases);
    for (int b = 0; b < count; ++b) {
      for (int k = 0; k < kBlockSize; k += kFloats, to += kFloats) {
        const Words codes = LoadBytes(blocks.codes + i + b * kBlockSize + k);
        Store(Code::Decode(codes, Words{} + bases[b]), to, kFloats);
      }
    }
  }
}

template <bool kIsSigned>
__attribute__((flatten)) void EncodeBlocks(Blocks blocks, int64_t begin, int64_t end,
                                           const float* from, BlockRounding rounding,
                                           Upcoming upcoming) {
  using Code = BlockCode<kIsSigned, Floats>;
  const Words strides = Counting(0) * rounding.Stride();
  for (int64_t i = begin; i < end; i += kGroupSize, from += kGroupSize) {
    const int count = BlocksInGroup(i, end);
    const auto largest = [&](int b) {
      Words x = {};
      for (int k = 0; b < count && k < kBlockSize; k += kFloats)
        x = Max(x, (Words)Load(from + b * kBlockSize + k, kFloats) & 0x7fffffffu);
      return x;
    };
    const Words scales = Code::ScaleFor(Code::Magnitude((Floats)LargestOfEach(largest)));
    const Words bases = Code::Base(scales), nudges = rounding.Nudge(i / kBlockSize, Counting(0));
    for (int b = 0; b < count; ++b) {
      const int64_t index = i + b * kBlockSize;
      for (const char* stream : upcoming.streams)
        Prefetch(stream, (index - begin) * upcoming.bytes);
      Prefetch(blocks.codes + index, end - begin);
      Words codes[kVectorsInBlock];
      for (int k = 0; k < kBlockSize; k += kFloats) {
        codes[k / kFloats] =
            Code::Encode(Load(from + b * kBlockSize + k, kFloats), Words{} + bases[b],
                         strides + k * rounding.Stride() + nudges[b]);
      }
      StoreSixteenBytes(codes, blocks.codes + index);
      blocks.scales[i / kBlockSize + b] = scales[b];
    }
  }
}

}  // namespace
}  // namespace fusedopt::cpu::FUSEDOPT_ISA

#endif  // FUSEDOPT_TF_OPS_CPU_BLOCK_LOOPS_H_
