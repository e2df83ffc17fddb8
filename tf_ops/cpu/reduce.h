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

// Here and below, `terms(cursor, out)` makes kCount Bundles. This calls `use(k, lane, vector)` on
// each term's vectors in the row of kStripLanes elements that starts at `index`.
template <typename Real, int kCount, typename Terms, typename Use>
void ReadRow(int64_t index, Terms& terms, Use use) {
#pragma GCC unroll 16
  for (int lane = 0; lane < kStripLanes; lane += 2 * kWidth<Real>) {
    Bundle<Real, LanesOf<Real>, 2> out[kCount];
    terms(Cursor<2>{index + lane, kWidth<Real>}, out);
    for (int k = 0; k < kCount; ++k) {
      out[k].ForEach([&](int v) { use(k, lane + v * kWidth<Real>, out[k].of[v]); });
    }
  }
}

// The terms of a row that is too short, padded. It stands in for them at index 0.
template <typename Real, int kCount>
struct ShortRow {
  Real of[kCount][kStripLanes];

  template <typename Terms>
  void Fill(int64_t begin, int64_t end, Real padding, Terms& terms) {
    for (auto& term : of) {
      for (Real& x : term) x = padding;
    }
    for (int64_t i = begin; i < end; i += kWidth<Real>) {
      const Cursor<1> at = {i, end - i < kWidth<Real> ? static_cast<int>(end - i) : kWidth<Real>};
      Bundle<Real, LanesOf<Real>, 1> out[kCount];
      terms(at, out);
      for (int k = 0; k < kCount; ++k) at.From(begin).Write(out[k], of[k]);
    }
  }

  template <typename Lanes>
  void operator()(Cursor<2> at, Lanes* out) const {
    for (int k = 0; k < kCount; ++k) out[k] = at.Read(of[k]);
  }
};

constexpr int kVectorsInRow = kStripLanes / kDoubles;

template <typename Reducer, typename Wide>
PartialOf<Reducer> Fold(const Reducer& reducer, const Wide* vectors) {
  const Wide folded = FoldInHalves<kVectorsInRow>(reducer, vectors);
  PartialOf<Reducer> lanes[kDoubles];
  for (int lane = 0; lane < kDoubles; ++lane) lanes[lane] = LaneOf(folded, lane);
  return FoldInHalves<kDoubles>(reducer, lanes);
}

// Of elements [begin, end), which number from 1 to kMost.
template <typename Real, int kMost, int kCount, typename Reducer, typename Terms>
void Reduce(const Reducer reducer, int64_t begin, int64_t end, Terms terms,
            PartialOf<Reducer> (&results)[kCount]) {
  // The short last row is read first, so that the loop makes no call.
  ShortRow<Real, kCount> last;
  const int64_t whole = end - (end - begin) % kStripLanes;
  if (whole < end) last.Fill(whole, end, reducer.neutral, terms);

  PartialOf<Reducer> strips[kCount][kMost / kStripSize];
  int count = 0;
  for (int64_t top = begin; top < end; top += kStripSize, ++count) {
    PartialOf<Reducer, Doubles> lanes[kCount][kVectorsInRow];
    for (auto& term : lanes) {
      for (auto& vector : term) vector = Nothing<Doubles>(reducer);
    }
    const auto add = [&](int k, int lane, auto x) { Add(reducer, x, lanes[k] + lane / kDoubles); };
    const bool is_last = whole < top + kStripSize;
    for (int64_t i = top; i < (is_last ? whole : top + kStripSize); i += kStripLanes) {
      ReadRow<Real, kCount>(i, terms, add);
    }
    if (is_last && whole < end) ReadRow<Real, kCount>(0, last, add);
    for (int k = 0; k < kCount; ++k) strips[k][count] = Fold(reducer, lanes[k]);
  }
  for (int k = 0; k < kCount; ++k) results[k] = MergeInPairs(reducer, strips[k], count);
}

// Returns the sum of the squares in one row of a matrix: see core/step/matrices.h. With
// kHasColumns, it also adds each to its column's sum.
template <typename Real, bool kHasColumns, typename Terms>
double SumSquaresOfRow(int64_t begin, int64_t end, Terms terms, double* columns) {
  constexpr int kHalves = kWidth<Real> / kDoubles;
  Doubles lanes[kVectorsInRow] = {};
  int64_t i = begin;
  for (; i + kStripLanes <= end; i += kStripLanes) {
    ReadRow<Real, 1>(i, terms, [&](int, int lane, auto x) {
      Add(Squares{}, x, lanes + lane / kDoubles);
      if constexpr (kHasColumns) {
        double* const sums = columns + (i - begin) + lane;
        Doubles held[kHalves];
        for (int k = 0; k < kHalves; ++k) held[k] = Load(sums + k * kDoubles, kDoubles);
        Add(Squares{}, x, held);
        for (int k = 0; k < kHalves; ++k) Store(held[k], sums + k * kDoubles, kDoubles);
      }
    });
  }
  if (i < end) {
    ShortRow<Real, 1> last;
    last.Fill(i, end, 0, terms);
    ReadRow<Real, 1>(0, last,
                     [&](int, int lane, auto x) { Add(Squares{}, x, lanes + lane / kDoubles); });
    for (int k = 0; kHasColumns && k < end - i; ++k) {
      columns[i - begin + k] += double{last.of[0][k]} * last.of[0][k];
    }
  }
  return Fold(Squares{}, lanes);
}

}  // namespace
}  // namespace fusedopt::cpu::FUSEDOPT_ISA

#endif  // FUSEDOPT_TF_OPS_CPU_REDUCE_H_
