#include "tf_ops/cpu/tensor_work.h"

#include <algorithm>
#include <cstring>

#include "tf_ops/core/norms/reducers.h"

namespace fusedopt::cpu {
namespace {

constexpr int kPieceSize = 4096;
constexpr int kRowsAtOnce = 8;

// The start of a row. Left out of line, GCC takes this for a function with no effect and drops it.
FUSEDOPT_INLINE void Prefetch(const void* stream, DType dtype, const Tile& row) {
  if (stream == nullptr) return;
  const char* const from = static_cast<const char*>(stream) + row.begin * BytesOf(dtype);
  const int bytes = std::min<int64_t>((row.end - row.begin) * BytesOf(dtype), 256);
  for (int i = 0; i < bytes; i += 64) __builtin_prefetch(from + i);
}

}  // namespace

TensorWork::TensorWork(const Step& step, int64_t tensor)
    : whole_(step.Whole(tensor)),
      rows_(step.RowsOf(tensor)),
      format_(step.format),
      lazy_(step.options[kLazy] && rows_.width) {}

int64_t TensorWork::Parts() const {
  return lazy_ ? TileCount(rows_.count, TileCount(kTileSize, rows_.width))
               : TileCount(whole_.end, kTileSize);
}

// Writes a sparse gradient out, one small piece at a time, so that the loops give the dense one's
// bits and its zeros come from cache.
template <typename Use>
void TensorWork::InDensePieces(int64_t part, Use use) const {
  const Tile tile = whole_.Piece(part, kTileSize);
  const int bytes = BytesOf(format_.weight);
  const int64_t width = rows_.width;
  alignas(64) char dense[kPieceSize * sizeof(double)];
  bool is_zero = false;
  int64_t first = rows_.Find(tile.begin / width, 0, rows_.count);
  for (int k = 0; k < TileCount(tile.end - tile.begin, kPieceSize); ++k) {
    Tile piece = tile.Piece(k, kPieceSize);
    if (!is_zero) std::memset(dense, 0, kPieceSize * bytes);
    is_zero = true;
    for (int64_t i = first; i < rows_.count && rows_.indices[i] * width < piece.end; ++i) {
      const int64_t row = rows_.indices[i] * width;
      if (row + width <= piece.end) first = i + 1;
      if (!rows_.IsFirst(i)) continue;
      const int64_t begin = std::max(row, piece.begin), end = std::min(row + width, piece.end);
      const char* const from =
          static_cast<const char*>(whole_.grad) + (i * width + begin - row) * bytes;
      std::memcpy(dense + (begin - piece.begin) * bytes, from, (end - begin) * bytes);
      is_zero = false;
    }
    piece.grad = dense;
    piece.grad_origin = piece.begin;
    use(piece);
  }
}

SquareSums TensorWork::Measure(const Loops& loops, const Scalars& scalars, int64_t part) const {
  if (!rows_.width) return loops.measure(scalars, whole_.Piece(part, kTileSize));
  SquareSums sums[kTileSize / kPieceSize];
  int count = 0;
  InDensePieces(part, [&](const Tile& piece) { sums[count++] = loops.measure(scalars, piece); });
  return MergeInPairs(Squares{}, sums, count);
}

void TensorWork::Update(const Loops& loops, const Scalars& scalars, int64_t part) const {
  const auto update = [&](const Tile& tile) { loops.update(scalars, format_, &tile, 1); };
  if (!rows_.width) return update(whole_.Piece(part, kTileSize));
  lazy_ ? UpdateRows(loops, scalars, part) : InDensePieces(part, update);
}

void TensorWork::UpdateRows(const Loops& loops, const Scalars& scalars, int64_t part) const {
  const int64_t width = rows_.width, length = TileCount(kTileSize, width);
  const int64_t end = std::min((part + 1) * length, rows_.count);
  for (int64_t i = part * length; i < end;) {
    Tile tiles[kRowsAtOnce];
    int count = 0;
    for (; i < end && count < kRowsAtOnce; ++i) {
      if (!rows_.IsFirst(i) || rows_.indices[i] * width >= whole_.end) continue;
      Tile& row = tiles[count++] = whole_.Piece(rows_.indices[i], width);
      row.grad_origin = row.begin - i * width;
      // Rows lie far apart, so several are asked for before any is needed.
      Prefetch(row.weight, format_.weight, row);
      for (const void* slot : row.slots) Prefetch(slot, format_.slot, row);
    }
    loops.update(scalars, format_, tiles, count);
  }
}

}  // namespace fusedopt::cpu
