// Slots in 8 bits. A slot is a flat run of codes, padded to whole blocks, and then a byte for each
// block: its scale. All zeros stand for zeros. Saved state holds this format, so it cannot change.
//
// A code is a float32 cut to three bits of mantissa, and the scale says from which exponent the
// block's codes count. Every block thus rounds to the same numbers, so storing what was loaded
// changes no value, and a block whose largest value moves adds no error to the others.
//
// The engines decode some blocks to float32 nearby, run the rule's ordinary loops on that, and
// encode the results. `Floats` is a float, or on the CPU a vector of them.
#ifndef FUSEDOPT_TF_OPS_CORE_CODECS_BLOCKS_H_
#define FUSEDOPT_TF_OPS_CORE_CODECS_BLOCKS_H_

#include <cstdint>

#include "tf_ops/core/codecs/codecs.h"

namespace fusedopt {

// Small, so that an outlier has few neighbours, and a GPU thread or a table's row has whole blocks.
inline constexpr int kBlockSize = 16;
// A rule's slots after these cannot be in blocks.
inline constexpr int kMaxSlotsInBlocks = 2;
// In place of a random one, it rounds to the nearest.
inline constexpr uint32_t kHalfNudge = 0x8000;

FUSEDOPT_INLINE int64_t BlockCount(int64_t elements) {
  return (elements + kBlockSize - 1) / kBlockSize;
}

// One slot of a tensor.
struct Blocks {
  uint8_t *codes, *scales;

  static FUSEDOPT_INLINE Blocks Of(void* slot, int64_t elements) {
    uint8_t* const codes = static_cast<uint8_t*>(slot);
    return {codes, codes + BlockCount(elements) * kBlockSize};
  }
};

// The address that element 0 would have, if element `first` is at `decoded`.
FUSEDOPT_INLINE void* OriginOf(float* decoded, int64_t first) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(decoded) - first * sizeof(float));
}

// With a sign there are 16 exponents, of which the lowest is spread evenly down to zero. Without
// one there are 32, and what is positive but below them is raised to the least: a second moment of
// zero under a live first one would make the step m / epsilon.
template <bool kIsSigned, typename Floats>
struct BlockCode {
  using Words = typename WordsOf<Floats>::Type;
  static constexpr int kDropped = 20;  // Of a float32's bits.
  static constexpr uint32_t kExponentsBelow = kIsSigned ? 16 : 31;

  // Its bits, which sort as the magnitudes do. No nudge can carry out of this NaN.
  static FUSEDOPT_INLINE Words Magnitude(Floats x) {
    const Words bits = BitCast<Words>(x) & 0x7fffffffu, nan = Words{} + 0x7fc00000u;
    return bits < nan ? bits : nan;
  }

  // It leaves room for the largest magnitude to be rounded up.
  static FUSEDOPT_INLINE Words ScaleFor(Words largest) {
    const Words top = (largest + ((1u << kDropped) - 1)) >> 23;
    return Max<Words>(top, Words{} + kExponentsBelow) - kExponentsBelow;
  }

  // `nudge` is as in RoundWith.
  static FUSEDOPT_INLINE Words Encode(Floats x, Words scale, Words nudge) {
    const Words magnitude = Magnitude(x);
    nudge = nudge << (kDropped - 16);
    if constexpr (kIsSigned) {
      const Words zero = (scale + 1) << 23;
      const Floats size = BitCast<Floats>(magnitude);
      const Words spread = BitCast<Words>(Max<Floats>(size * 0.5f + BitCast<Floats>(zero), size));
      return (spread - zero + nudge) >> kDropped | (x < 0 ? Words{} + 0x80u : Words{});
    } else {
      const Words zero = scale << 3;
      const Words code = Max<Words>((magnitude + nudge) >> kDropped, zero + 1) - zero;
      return magnitude == 0 ? Words{} : code;
    }
  }

  static FUSEDOPT_INLINE Floats Decode(Words code, Words scale) {
    if constexpr (kIsSigned) {
      const Words zero = (scale + 1) << 23;
      const Floats spread = BitCast<Floats, Words>(((code & 0x7fu) << kDropped) + zero);
      const Floats low = (spread - BitCast<Floats>(zero)) * 2.0f;
      const Words size = BitCast<Words, Floats>(low < spread ? low : spread);
      return BitCast<Floats, Words>(size | (code & 0x80u) << 24);
    } else {
      return BitCast<Floats, Words>(code == 0 ? Words{} : (code + (scale << 3)) << kDropped);
    }
  }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_CODECS_BLOCKS_H_
