// Moves 8-bit slots to and from float32: see core/codecs/blocks.h.
#ifndef FUSEDOPT_TF_OPS_CPU_BLOCK_LOOPS_H_
#define FUSEDOPT_TF_OPS_CPU_BLOCK_LOOPS_H_

#include "tf_ops/core/codecs/blocks.h"
#include "tf_ops/cpu/lanes.h"
#include "tf_ops/cpu/loops.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

constexpr int kFloats = kWidth<float>, kVectorsInBlock = kBlockSize / kFloats;

template <bool kIsSigned>
void DecodeBlocks(Blocks blocks, int64_t begin, int64_t end, float* to) {
  for (int64_t i = begin; i < end; i += kBlockSize) {
    const Words scale = Words{} + blocks.scales[static_cast<uint64_t>(i) / kBlockSize];
    for (int k = 0; k < kBlockSize; k += kFloats, to += kFloats) {
      Store(BlockCode<kIsSigned, Floats>::Decode(LoadBytes(blocks.codes + i + k), scale), to,
            kFloats);
    }
  }
}

template <bool kIsSigned, typename Nudge>
FUSEDOPT_INLINE void EncodeEach(Blocks blocks, int64_t begin, int64_t end, const float* from,
                                Upcoming upcoming, Nudge nudge) {
  using Code = BlockCode<kIsSigned, Floats>;
  for (int64_t i = begin; i < end; i += kBlockSize) {
    for (const char* stream : upcoming.streams) Prefetch(stream, (i - begin) * upcoming.bytes);
    Prefetch(blocks.codes + i, end - begin);
    Floats x[kVectorsInBlock];
    Words largest = {}, codes[kVectorsInBlock];
    for (int k = 0; k < kVectorsInBlock; ++k, from += kFloats) {
      x[k] = Load(from, kFloats);
      largest = Max(largest, Code::Magnitude(x[k]));
    }
    const Words scale = Code::ScaleFor(LargestLane(largest));
    for (int k = 0; k < kVectorsInBlock; ++k) {
      codes[k] = Code::Encode(x[k], scale, nudge(i, Counting(k * kFloats)));
    }
    StoreSixteenBytes(codes, blocks.codes + i);
    blocks.scales[static_cast<uint64_t>(i) / kBlockSize] = scale[0];
  }
}

template <bool kIsSigned>
__attribute__((flatten)) void EncodeBlocks(Blocks blocks, int64_t begin, int64_t end,
                                           const float* from, const Dither* given, int stream,
                                           Upcoming upcoming) {
  const auto encode = [&](auto nudge) {
    EncodeEach<kIsSigned>(blocks, begin, end, from, upcoming, nudge);
  };
  if (given == nullptr) return encode([](int64_t, Words) { return Words{} + kHalfNudge; });
  const Dither dither = *given;  // A copy, which the stores cannot alias.
  encode([&](int64_t i, Words offset) { return dither.Nudge(stream, i, offset); });
}

}  // namespace
}  // namespace fusedopt::cpu::FUSEDOPT_ISA

#endif  // FUSEDOPT_TF_OPS_CPU_BLOCK_LOOPS_H_
