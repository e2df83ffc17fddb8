// Reduces runs of neighbouring elements, in the order that core/step/tiling.h lays down.
#ifndef FUSEDOPT_TF_OPS_CPU_REDUCE_H_
#define FUSEDOPT_TF_OPS_CPU_REDUCE_H_

#include "tf_ops/core/norms/reducers.h"
#include "tf_ops/core/step/tiling.h"
#include "tf_ops/cpu/lanes.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

constexpr int kDoubles = kWidth<double>;

inline double LaneOf(Doubles x, int lane) { return x[lane]; }
inline Scaled<double> LaneOf(Scaled<Doubles> x, int lane) { return {x.scale[lane], x.sum[lane]}; }

// Adds each lane to its own partial result, of which floats take two vectors.
template <typename Reducer, typename Wide>
void Add(const Reducer& reducer, Doubles x, Wide* partials) {
  partials[0] = reducer.Merge(partials[0], reducer.Of(x));
}
template <typename Reducer, typename Wide>
void Add(const Reducer& reducer, Floats x, Wide* partials) {
  Add(reducer, LowHalf(x), partials);
  Add(reducer, HighHalf(x), partials + 1);
}
// A float32's square is exact in double, so fusing changes no bit.
inline void Add(const Squares&, Floats x, Doubles* sums) {
  sums[0] = AddExactSquare(sums[0], LowHalf(x));
  sums[1] = AddExactSquare(sums[1], HighHalf(x));
}

// Reduces kCount terms at once. `terms(vectors, out)` makes them from a vector of each stream.
template <int kCount, int kStreams, typename T, typename Reducer, typename Terms>
class Reduction {
 public:
  using Partial = PartialOf<Reducer>;

  Reduction(const Reducer& reducer, const Terms& terms) : reducer_(reducer), terms_(terms) {}

  // Of the first `size` elements, from 1 to kMost.
  template <int kMost>
  void Run(const T* const (&streams)[kStreams], int size, Partial (&results)[kCount]) const {
    // The short last row is copied out first, so that the loop makes no call.
    T last_row[kStreams][kStripLanes];
    const int whole = size - size % kStripLanes;
    for (int k = 0; k < kStreams && whole < size; ++k) {
      const LanesOf<T> neutral = LanesOf<T>{} + static_cast<RealOf<T>>(reducer_.neutral);
      for (int i = 0; i < kStripLanes; i += kWidth<T>) Store(neutral, last_row[k] + i, kWidth<T>);
      __builtin_memcpy(last_row[k], streams[k] + whole, (size - whole) * sizeof(T));
    }

    Partial strips[kCount][kMost / kStripSize];
    int count = 0;
    for (int i = 0; i < size; ++count) {
      Wide lanes[kCount][kVectors];
      for (auto& term : lanes) {
        for (Wide& vector : term) vector = Nothing<Doubles>(reducer_);
      }
      for (const int end = size - i < kStripSize ? size : i + kStripSize; i < end;
           i += kStripLanes) {
        const T* row[kStreams];
        for (int k = 0; k < kStreams; ++k) row[k] = i < whole ? streams[k] + i : last_row[k];
        AddRow(row, lanes);
      }
      for (int k = 0; k < kCount; ++k) strips[k][count] = Fold(lanes[k]);
    }
    for (int k = 0; k < kCount; ++k) results[k] = MergeInPairs(reducer_, strips[k], count);
  }

 private:
  using Wide = PartialOf<Reducer, Doubles>;
  static constexpr int kVectors = kStripLanes / kDoubles;

  void AddRow(const T* const (&row)[kStreams], Wide (&lanes)[kCount][kVectors]) const {
#pragma GCC unroll 16
    for (int lane = 0; lane < kStripLanes; lane += kWidth<T>) {
      LanesOf<T> vectors[kStreams], terms[kCount];
      for (int k = 0; k < kStreams; ++k) {
        if (lane * sizeof(T) % kCacheLineBytes == 0) Prefetch(row[k] + lane);
        vectors[k] = Load(row[k] + lane, kWidth<T>);
      }
      terms_(vectors, terms);
      for (int k = 0; k < kCount; ++k) Add(reducer_, terms[k], lanes[k] + lane / kDoubles);
    }
  }

  Partial Fold(const Wide* vectors) const {
    const Wide folded = FoldInHalves<kVectors>(reducer_, vectors);
    Partial lanes[kDoubles];
    for (int lane = 0; lane < kDoubles; ++lane) lanes[lane] = LaneOf(folded, lane);
    return FoldInHalves<kDoubles>(reducer_, lanes);
  }

  const Reducer reducer_;
  const Terms terms_;
};

template <int kMost, int kCount, int kStreams, typename T, typename Reducer, typename Terms>
void Reduce(const Reducer& reducer, const T* const (&streams)[kStreams], int size, Terms terms,
            PartialOf<Reducer> (&results)[kCount]) {
  Reduction<kCount, kStreams, T, Reducer, Terms>(reducer, terms)
      .template Run<kMost>(streams, size, results);
}

}  // namespace
}  // namespace fusedopt::cpu::FUSEDOPT_ISA

#endif  // FUSEDOPT_TF_OPS_CPU_REDUCE_H_
