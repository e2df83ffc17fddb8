// A bare loop over the bytes of an AdamW step: four streams read, three written, no real
// arithmetic.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace {

constexpr int64_t kChunk = 1 << 18;

void Touch(const float* __restrict g, float* __restrict w, float* __restrict m, float* __restrict v,
           int64_t begin, int64_t end, float zero) {
  for (int64_t i = begin; i < end; ++i) {
    w[i] += zero * g[i];
    m[i] += zero * g[i];
    v[i] += zero * g[i];
  }
}

}  // namespace

// `pointers` holds each tensor's gradient, weight and two moments. `zero` leaves their values as
// they are, without the compiler knowing.
extern "C" void memory_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                             int64_t thread_count, float zero) {
  std::vector<std::pair<int64_t, int64_t>> chunks;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t begin = 0; begin < sizes[i]; begin += kChunk) chunks.emplace_back(i, begin);
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t chunk; (chunk = next++) < chunks.size();) {
      const auto [i, begin] = chunks[chunk];
      float* const* p = pointers + 4 * i;
      Touch(p[0], p[1], p[2], p[3], begin, std::min(begin + kChunk, sizes[i]), zero);
    }
  };
  std::vector<std::thread> threads;
  for (int64_t t = 1; t < thread_count; ++t) threads.emplace_back(work);
  work();
  for (std::thread& thread : threads) thread.join();
}
