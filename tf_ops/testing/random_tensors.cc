#include "tf_ops/testing/random_tensors.h"

#include <cstring>

#include "tf_ops/core/codecs/blocks.h"
#include "tf_ops/testing/expect.h"

namespace fusedopt::testing {
namespace {

constexpr int kMargin = 65;  // Elements on each side of a tensor. Odd, so that it is misaligned.
constexpr uint8_t kMarginByte = 0xa5;

struct Layout {
  int mantissa_bits, bias;
};
constexpr Layout kLayouts[] = {{23, 127}, {52, 1023}, {10, 15}, {7, 127}};

}  // namespace

// Left uninstrumented, or it would take most of ThreadSanitizer's time.
__attribute__((no_sanitize("thread"))) uint64_t Digest(std::initializer_list<Span<Buffer>> lists) {
  uint64_t digest = 0;
  for (const Span<Buffer>& list : lists) {
    for (int64_t t = 0; t < list.size; ++t) {
      const int bytes = BytesOf(list[t].dtype);
      const uint8_t *begin = static_cast<uint8_t*>(list[t].data),
                    *end = begin + list[t].size * bytes;
      for (int i = 0; i < kMargin * bytes; ++i) {
        if (begin[-1 - i] != kMarginByte || end[i] != kMarginByte) Expect(false, "wrote a margin");
      }
      for (const uint8_t* at = begin; at != end; ++at) digest = (digest ^ *at) * 0x100000001b3;
    }
  }
  return digest;
}

Span<Buffer> RandomTensors::List(DType dtype, const std::vector<int64_t>& sizes, bool is_signed) {
  const int bytes = BytesOf(dtype);
  const Layout layout = kLayouts[IsFloat(dtype) ? static_cast<int>(dtype) : 0];
  std::vector<Buffer>& list = lists_.emplace_back();
  for (const int64_t size : sizes) {
    uint8_t* data =
        memory_.emplace_back((size + 2 * kMargin) * bytes, kMarginByte).data() + kMargin * bytes;
    for (int64_t i = 0; i < size; ++i) {
      const uint64_t r = random_(), kind = r >> 59;
      // No float64 denormals, which a CPU flushes and a GPU keeps.
      const bool zero = kind == 0 || (kind == 1 && dtype == DType::kFloat64);
      const uint64_t exponent = kind < 2 ? 0 : layout.bias - (r >> 56 & 7);
      const uint64_t mantissa = zero ? 0 : r & ((1ull << layout.mantissa_bits) - 1);
      const uint64_t sign = is_signed && (r >> 55 & 1);
      const uint64_t bits = sign << (8 * bytes - 1) | exponent << layout.mantissa_bits | mantissa;
      std::memcpy(data + i * bytes, IsFloat(dtype) ? &bits : &r, bytes);
    }
    list.push_back({data, dtype, {}, size});
  }
  for (Buffer& buffer : list) buffer.shape = {&buffer.size, 1};
  return SpanOf(list);
}

Span<Buffer> RandomTensors::ListInBlocks(const std::vector<int64_t>& sizes, bool is_signed) {
  std::vector<Buffer>& list = lists_.emplace_back();
  for (const int64_t size : sizes) {
    const int64_t count = BlockCount(size), bytes = count * (kBlockSize + 1);
    uint8_t* const data = memory_.emplace_back(bytes + 2 * kMargin, kMarginByte).data() + kMargin;
    const Blocks blocks = Blocks::Of(data, size);
    for (int64_t i = 0; i < count * kBlockSize; ++i) blocks.codes[i] = random_();
    for (int64_t i = 0; i < count; ++i) blocks.scales[i] = (is_signed ? 111 : 96) - Below(8);
    list.push_back({data, DType::kInt8, {}, bytes});
  }
  for (Buffer& buffer : list) buffer.shape = {&buffer.size, 1};
  return SpanOf(list);
}

Buffer RandomTensors::Integers(std::vector<int64_t> values) {
  const int64_t size = values.size();
  int64_t* const data = integers_.emplace_back(std::move(values)).data();
  return {data, DType::kInt64, SpanOf(integers_.emplace_back(1, size)), size};
}

Span<Buffer> RandomTensors::AsRows(Span<Buffer> list, int64_t width) {
  std::vector<Buffer> rows(list.begin(), list.end());
  for (Buffer& buffer : rows) {
    buffer.shape = SpanOf(integers_.emplace_back(std::vector{buffer.size / width, width}));
  }
  return Keep(rows);
}

Span<Buffer> RandomTensors::Scalar(double value) {
  return Keep({{values_.emplace_back(1, value).data(), DType::kFloat64, {}, 1}});
}

Span<Buffer> RandomTensors::Scalars(int64_t count, double scale) {
  std::vector<double>& values = values_.emplace_back(count);
  for (double& value : values) value = (10 + random_() % 990) * scale;
  Buffer& buffer = lists_.emplace_back(1)[0];
  buffer = {values.data(), DType::kFloat64, {&buffer.size, 1}, count};
  return {&buffer, 1};
}

}  // namespace fusedopt::testing
