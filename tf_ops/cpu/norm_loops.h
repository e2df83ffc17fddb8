// Part of one pass of core/norms/norms.h.
#ifndef FUSEDOPT_TF_OPS_CPU_NORM_LOOPS_H_
#define FUSEDOPT_TF_OPS_CPU_NORM_LOOPS_H_

#include "tf_ops/core/norms/norms.h"
#include "tf_ops/cpu/lanes.h"
#include "tf_ops/cpu/loops.h"
#include "tf_ops/cpu/reduce.h"

namespace fusedopt::cpu::FUSEDOPT_ISA {
namespace {

// Gathers a pass's results, which come in order, and rounds them to its dtype in bulk.
class Results {
 public:
  Results(const Pass& pass, int64_t first) : to_(pass.to), dtype_(pass.to_dtype), next_(first) {}

  // For at most kColumnBlock.
  double* Append(int count) {
    if (count_ + count > kColumnBlock) Flush();
    count_ += count;
    return values_ + count_ - count;
  }

  __attribute__((noinline)) void Flush() {
    if (dtype_ == DType::kFloat32) Convert(static_cast<float*>(to_) + next_);
    if (dtype_ == DType::kFloat64) Convert(static_cast<double*>(to_) + next_);
    if (dtype_ == DType::kFloat16) Round(static_cast<Float16*>(to_) + next_);
    if (dtype_ == DType::kBfloat16) Round(static_cast<Bfloat16*>(to_) + next_);
    next_ += count_;
    count_ = 0;
  }

 private:
  template <typename Real>
  void Convert(Real* to) const {
    for (int i = 0; i < count_; ++i) to[i] = values_[i];
  }

  template <typename T>
  void Round(T* to) const {
    float floats[kColumnBlock];
    Convert(floats);
    int i = 0;
    for (; i + kWidth<T> <= count_; i += kWidth<T>)
      Store(Load(floats + i, kWidth<T>), to + i, kWidth<T>);
    if (i < count_) Store(Load(floats + i, count_ - i), to + i, count_ - i);
  }

  void* const to_;
  const DType dtype_;
  int64_t next_;
  int count_ = 0;
  double values_[kColumnBlock];
};

template <typename T, typename Reducer>
double ColumnNorm(const Reducer& reducer, const T* top, int rows, int64_t stride) {
  auto partial = Nothing<double>(reducer);
  for (int row = 0; row < rows; ++row) {
    const double x = Load(top + row * stride, 1)[0];
    partial = reducer.Merge(partial, reducer.Of(x));
  }
  return reducer.Norm(partial);
}

// Of `columns` neighbours, each `rows` long, whose rows are `stride` apart.
template <typename T, typename Reducer>
void ColumnNorms(const Reducer& reducer, const T* top, int rows, int64_t stride, int columns,
                 double* norms) {
  constexpr int kHalves = kWidth<T> / kDoubles, kRowsAtOnce = 4;
  const int whole = columns - columns % kWidth<T>;
  PartialOf<Reducer, Doubles> partials[kColumnBlock / kDoubles];
  for (int first = 0; whole && (first == 0 || first < rows); first += kRowsAtOnce) {
    const int end = first + kRowsAtOnce < rows ? first + kRowsAtOnce : rows;
    for (int i = 0; i < whole; i += kWidth<T>) {
      PartialOf<Reducer, Doubles> held[kHalves];
      for (int k = 0; k < kHalves; ++k)
        held[k] = first ? partials[i / kDoubles + k] : Nothing<Doubles>(reducer);
      for (int row = first; row < end; ++row) {
        Prefetch(top + row * stride + i);
        Add(reducer, Load(top + row * stride + i, kWidth<T>), held);
      }
      for (int k = 0; k < kHalves; ++k) {
        if (end < rows) {
          partials[i / kDoubles + k] = held[k];
        } else {
          Store(reducer.Norm(held[k]), norms + i + k * kDoubles, kDoubles);
        }
      }
    }
  }
  // A short vector is slow to load, and may be all that there is.
  for (int i = whole; i < columns; ++i) norms[i] = ColumnNorm(reducer, top + i, rows, stride);
}

template <typename T, typename Reducer>
__attribute__((flatten, noinline)) void ByColumns(const Reducer reducer, const Pass pass,
                                                  int64_t begin, int64_t end) {
  const T* const from = static_cast<const T*>(pass.from);
  const int64_t chunks = pass.Chunks(), blocks = TileCount(pass.inner, kColumnBlock);
  int64_t column = begin % blocks * kColumnBlock, chunk = begin / blocks % chunks;
  int64_t outer = begin / blocks / chunks;
  Results results(pass, begin / blocks * pass.inner + column);
  for (; pass.inner == 1 && begin < end; ++begin) {  // Rows so short that the rest would weigh.
    *results.Append(1) = ColumnNorm(reducer, from + begin * pass.length, pass.length, 1);
  }
  for (; begin < end; ++begin) {
    const int64_t top = (outer * pass.length + chunk * kColumnChunk) * pass.inner + column;
    const int columns = pass.inner - column < kColumnBlock ? pass.inner - column : kColumnBlock;
    ColumnNorms(reducer, pass.length ? from + top : from, pass.ChunkLength(chunk), pass.inner,
                columns, results.Append(columns));
    if ((column += columns) < pass.inner) continue;
    column = 0;
    if (++chunk == chunks) chunk = 0, ++outer;
  }
  results.Flush();
}

// Of kCount units, `gap` apart. False, having done nothing, if their lengths differ.
template <int kCount, typename T, typename Reducer>
bool RowNorms(const Reducer& reducer, const Pass& pass, int64_t first, int gap, double* norms) {
  const int64_t chunks = pass.Chunks();
  const T* streams[kCount];
  int lengths[kCount];
  for (int k = 0; k < kCount; ++k) {
    const int64_t unit = first + k * gap, row = chunks > 1 ? unit / chunks : unit;
    const int64_t chunk = unit - row * chunks;
    streams[k] = static_cast<const T*>(pass.from) + row * pass.length + chunk * kRowChunk;
    lengths[k] = pass.ChunkLength(chunk);
    if (lengths[k] != lengths[0]) return false;
  }
  PartialOf<Reducer> partials[kCount];
  const auto read = [&](auto at, auto* out) {
    for (int k = 0; k < kCount; ++k) out[k] = at.Read(streams[k]);
  };
  Reduce<RealOf<T>, kRowChunk>(reducer, 0, lengths[0], read, partials);
  for (int k = 0; k < kCount; ++k) norms[k * gap] = reducer.Norm(partials[k]);
  return true;
}

template <typename T, typename Reducer>
__attribute__((flatten, noinline)) void ByRows(const Reducer reducer, const Pass pass,
                                               int64_t begin, int64_t end) {
  // Memory serves several distant streams faster than one. Powers are slower than either.
  constexpr int kStreams = std::is_same_v<Reducer, Powers> ? 1 : 4;
  Results results(pass, begin);
  for (; begin < end; begin += kColumnBlock) {
    const int count = end - begin < kColumnBlock ? end - begin : kColumnBlock;
    const int gap = TileCount(count, kStreams);
    double* const norms = results.Append(count);
    for (int i = 0; i < gap; ++i) {
      if constexpr (kStreams > 1) {
        const bool all_there = i + (kStreams - 1) * gap < count;
        if (all_there && RowNorms<kStreams, T>(reducer, pass, begin + i, gap, norms + i)) continue;
      }
      for (int k = i; k < count; k += gap) RowNorms<1, T>(reducer, pass, begin + k, 0, norms + k);
    }
  }
  results.Flush();
}

template <typename T>
void TakeNorms(const Pass& pass, double order, int64_t begin, int64_t end) {
  WithReducer<T>(order, [&](auto reducer) {
    pass.ByRows() ? ByRows<T>(reducer, pass, begin, end) : ByColumns<T>(reducer, pass, begin, end);
  });
}

}  // namespace
}  // namespace fusedopt::cpu::FUSEDOPT_ISA

#endif  // FUSEDOPT_TF_OPS_CPU_NORM_LOOPS_H_
