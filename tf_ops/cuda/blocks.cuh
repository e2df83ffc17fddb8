// Moves a tile's 8-bit slots to and from float32 in shared memory: see core/codecs/blocks.h.
#ifndef FUSEDOPT_TF_OPS_CUDA_BLOCKS_CUH_
#define FUSEDOPT_TF_OPS_CUDA_BLOCKS_CUH_

#include <cuda_runtime.h>

#include <cstdint>

#include "tf_ops/core/codecs/blocks.h"
#include "tf_ops/cuda/packs.cuh"
#include "tf_ops/cuda/step_batch.cuh"

namespace fusedopt::cuda {

__device__ inline float* DecodedSlot(int k) {
  return reinterpret_cast<float*>(dynamic_shared) + k * kTileSize;
}

// One thread takes the whole block that starts at element `index` of the variable.
// Out of line, so that a rule's kernels share one copy.
template <bool kIsSigned>
__device__ __attribute__((noinline)) void DecodeBlock(Blocks blocks, int64_t index, float* to) {
  Pack<uint8_t, kBlockSize> codes;
  if (IsAligned(blocks.codes)) {
    codes.Load(blocks.codes, index);
  } else {
    for (int i = 0; i < kBlockSize; ++i) codes.elements[i] = blocks.codes[index + i];
  }
  using Code = BlockCode<kIsSigned, float>;
  const uint32_t base = Code::Base(blocks.scales[index / kBlockSize]);
  Cursor<kBlockSize>{0}.Fill(to, [&](int i) { return Code::Decode(codes.elements[i], base); });
}

template <bool kIsSigned>
__device__ __attribute__((noinline)) void EncodeBlock(Blocks blocks, int64_t index,
                                                      const float* from, BlockRounding rounding) {
  using Code = BlockCode<kIsSigned, float>;
  const auto x = Cursor<kBlockSize>{0}.Read(from);
  uint32_t largest = 0;
  x.ForEach([&](int i) { largest = Max(largest, Code::Magnitude(x.of[i])); });
  const uint32_t scale = Code::ScaleFor(largest);
  const uint32_t nudge = rounding.Nudge(index / kBlockSize, 0u);
  Pack<uint8_t, kBlockSize> codes;
  x.ForEach([&](uint32_t i) {
    codes.elements[i] = Code::Encode(x.of[i], Code::Base(scale), nudge + i * rounding.Stride());
  });
  if (IsAligned(blocks.codes)) {
    codes.Store(blocks.codes, index);
  } else {
    for (int i = 0; i < kBlockSize; ++i) blocks.codes[index + i] = codes.elements[i];
  }
  blocks.scales[index / kBlockSize] = scale;
}

// Whether kernels with these codecs are ever given 8-bit slots.
template <typename Slots>
inline constexpr bool kMayBeDecoded = std::is_same_v<typename Slots::Element, float>;

// Calls `use(k, is_signed, blocks, index, decoded)` on this thread's share of the blocks of a tile
// of `size` elements. `place(i)` is where the tile's element lies in `whole`, or -1 if nowhere.
template <typename Formula, int kThreads, typename Place, typename Use>
__device__ void ForEachBlock(const Tile& whole, int size, Place place, Use use) {
#pragma unroll 1
  for (int i = threadIdx.x * kBlockSize; i < size; i += kThreads * kBlockSize) {
    const int64_t index = place(i);
    Formula::ForEachSlotInBlocks([&](int k, auto is_signed) {
      if (index < 0 || !whole.slots[k]) return;
      use(k, is_signed, Blocks::Of(whole.slots[k], whole.end), index, DecodedSlot(k) + i);
    });
  }
}

// The whole block of threads calls each of these two.
template <typename Formula, int kThreads, typename Place>
__device__ void DecodeTile(const Tile& whole, int size, Place place) {
  ForEachBlock<Formula, kThreads>(whole, size, place,
                                  [](int, auto is_signed, Blocks blocks, int64_t index, float* to) {
                                    DecodeBlock<decltype(is_signed)::value>(blocks, index, to);
                                  });
  __syncthreads();
}

template <int kThreads, typename Formula, typename Place>
__device__ void EncodeTile(const Formula& formula, const Tile& whole, int size, Place place) {
  __syncthreads();
  ForEachBlock<Formula, kThreads>(
      whole, size, place, [&](int k, auto is_signed, Blocks blocks, int64_t index, float* from) {
        EncodeBlock<decltype(is_signed)::value>(blocks, index, from,
                                                {formula.dithers, formula.dither, k});
      });
}

// Has `tile` find the variable's element `first` at the start of the decoded slots.
__device__ inline void UseDecoded(Tile& tile, int64_t first) {
  for (int k = 0; k < kMaxSlotsInBlocks; ++k) {
    if (tile.slots[k]) tile.slots[k] = OriginOf(DecodedSlot(k), first);
  }
}

}  // namespace fusedopt::cuda

#endif  // FUSEDOPT_TF_OPS_CUDA_BLOCKS_CUH_
