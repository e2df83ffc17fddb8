#include "tf_ops/cpu/tensor_work.h"

#include <algorithm>
#include <cstring>

#include "tf_ops/core/norms/reducers.h"

namespace fusedopt::cpu {
namespace {

constexpr int kPieceSize = 4096;
constexpr int kRowsAtOnce = 1024;

}  // namespace

TensorWork::TensorWork(const Step& step, int64_t tensor, double* scratch)
    : whole_(step.Whole(tensor)),
      rows_(step.RowsOf(tensor)),
      format_(step.format),
      lazy_(step.options[kLazy] && rows_.width),
      has_columns_(step.descriptor().HasColumns()) {
  whole_.matrices.scratch = scratch;
}

int64_t TensorWork::Parts() const {
  return lazy_ ? TileCount(rows_.count, TileCount(kTileSize, rows_.width))
               : TileCount(whole_.end, kTileSize);
}

int64_t TensorWork::RowUnitsInPart() const {
  const int64_t rows = has_columns_ ? std::min<int64_t>(whole_.matrices.height, kChunkHeight) : 1;
  return TileCount(kTileSize, rows * whole_.matrices.width);
}

int64_t TensorWork::RowParts() const {
  return whole_.matrices.width ? TileCount(RowUnits(), RowUnitsInPart()) : 0;
}

void TensorWork::MoveRows(const Loops& loops, const Scalars& scalars, int64_t part) const {
  const int64_t length = RowUnitsInPart(), begin = part * length;
  loops.move_rows(scalars, format_, margins(), begin, std::min(begin + length, RowUnits()));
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
  if (!rows_.width) return loops.measure(scalars, format_, whole_.Piece(part, kTileSize));
  SquareSums sums[kTileSize / kPieceSize];
  int count = 0;
  InDensePieces(part,
                [&](const Tile& piece) { sums[count++] = loops.measure(scalars, format_, piece); });
  return MergeInPairs(Squares{}, sums, count);
}

void TensorWork::Update(const Loops& loops, const Scalars& scalars, int64_t part) const {
  const auto update = [&](const Tile& tile) { loops.update(scalars, format_, tile, {}); };
  if (!rows_.width) return update(whole_.Piece(part, kTileSize));
  lazy_ ? UpdateRows(loops, scalars, part) : InDensePieces(part, update);
}

void TensorWork::UpdateRows(const Loops& loops, const Scalars& scalars, int64_t part) const {
  const int64_t width = rows_.width, length = TileCount(kTileSize, width);
  const int64_t end = std::min((part + 1) * length, rows_.count);
  const int64_t limit = whole_.end / width;
  for (int64_t i = part * length; i < end;) {
    RowPlace places[kRowsAtOnce];
    int count = 0;
    for (; i < end && count < kRowsAtOnce; ++i) {
      places[count] = {rows_.indices[i] * width, (rows_.indices[i] - i) * width};
      count += rows_.IsFirst(i) && rows_.indices[i] < limit;
    }
    if (count) loops.update(scalars, format_, whole_.Piece(0, width), {places, count});
  }
}

}  // namespace fusedopt::cpu
