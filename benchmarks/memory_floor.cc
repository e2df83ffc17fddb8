// Bare loops over the bytes that an op moves, with no real arithmetic.
//
// Each takes `pointers` to every tensor's gradient, weight and two moments, and a `zero` that the
// compiler cannot see.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

constexpr int64_t kChunk = 1 << 18;

template <typename Touch>
void ForEachChunk(float* const* pointers, const int64_t* sizes, int64_t count, int64_t thread_count,
                  Touch touch) {
  std::vector<std::pair<int64_t, int64_t>> chunks;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t begin = 0; begin < sizes[i]; begin += kChunk) chunks.emplace_back(i, begin);
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t chunk; (chunk = next++) < chunks.size();) {
      const auto [i, begin] = chunks[chunk];
      float* const* p = pointers + 4 * i;
      touch(p[0] + begin, p[1] + begin, p[2] + begin, p[3] + begin,
            std::min(kChunk, sizes[i] - begin));
    }
  };
  std::vector<std::thread> threads;
  for (int64_t t = 1; t < thread_count; ++t) threads.emplace_back(work);
  work();
  for (std::thread& thread : threads) thread.join();
}

std::atomic<uint32_t> sink;

}  // namespace

// Four streams read, three written.
extern "C" void update_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                             int64_t threads, float zero) {
  ForEachChunk(pointers, sizes, count, threads,
               [zero](const float* __restrict g, float* __restrict w, float* __restrict m,
                      float* __restrict v, int64_t size) {
                 for (int64_t i = 0; i < size; ++i) {
                   w[i] += zero * g[i];
                   m[i] += zero * g[i];
                   v[i] += zero * g[i];
                 }
               });
}

// Three streams read, two written: the weights, and the first or the second moments.
template <bool kSecond>
void OneSlot(float* const* pointers, const int64_t* sizes, int64_t count, int64_t threads,
             float zero) {
  ForEachChunk(
      pointers, sizes, count, threads,
      [zero](const float* __restrict g, float* __restrict w, float* m, float* v, int64_t size) {
        float* __restrict slot = kSecond ? v : m;
        for (int64_t i = 0; i < size; ++i) {
          w[i] += zero * g[i];
          slot[i] += zero * g[i];
        }
      });
}

extern "C" void m_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                        int64_t threads, float zero) {
  OneSlot<false>(pointers, sizes, count, threads, zero);
}

extern "C" void v_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                        int64_t threads, float zero) {
  OneSlot<true>(pointers, sizes, count, threads, zero);
}

// The gradients, read four quarters at a time, which is faster than from end to end.
extern "C" void read_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                           int64_t threads, float) {
  ForEachChunk(
      pointers, sizes, count, threads, [](const float* g, float*, float*, float*, int64_t size) {
        const auto* words = reinterpret_cast<const uint32_t*>(g);
        const int64_t quarter = size / 4;
        uint32_t bits = 0;
        for (int64_t i = 0; i < quarter; ++i) {
          bits |= words[i] | words[i + quarter] | words[i + 2 * quarter] | words[i + 3 * quarter];
        }
        sink.store(bits, std::memory_order_relaxed);
      });
}

// The first moments, zeroed with streaming stores, which are faster than memset.
extern "C" void write_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                            int64_t threads, float) {
  ForEachChunk(pointers, sizes, count, threads,
               [](const float*, float*, float* m, float*, int64_t size) {
                 int64_t i = 0;
#if defined(__x86_64__)
                 for (; i + 16 <= size; i += 16) {
                   for (int k = 0; k < 16; k += 4) _mm_stream_ps(m + i + k, __m128{});
                 }
                 _mm_sfence();
#endif
                 std::memset(m + i, 0, (size - i) * sizeof(float));
               });
}
