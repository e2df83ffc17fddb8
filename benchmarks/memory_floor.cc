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

// The gradients are read, and these are read and written: the weights, and each moment that is set.
template <bool kFirst, bool kSecond>
void Update(float* const* pointers, const int64_t* sizes, int64_t count, int64_t threads,
            float zero) {
  ForEachChunk(pointers, sizes, count, threads,
               [zero](const float* __restrict g, float* __restrict w, float* __restrict m,
                      float* __restrict v, int64_t size) {
                 for (int64_t i = 0; i < size; ++i) {
                   w[i] += zero * g[i];
                   if (kFirst) m[i] += zero * g[i];
                   if (kSecond) v[i] += zero * g[i];
                 }
               });
}

// Only the moments are read and written, as if all else were in cache.
extern "C" void moments_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                              int64_t threads, float zero) {
  ForEachChunk(
      pointers, sizes, count, threads,
      [zero](const float*, float*, float* __restrict m, float* __restrict v, int64_t size) {
        for (int64_t i = 0; i < size; ++i) m[i] += zero, v[i] += zero;
      });
}

// The gradients are read, and added to the first moments, which stand for accumulators.
extern "C" void accumulate_floor(float* const* pointers, const int64_t* sizes, int64_t count,
                                 int64_t threads, float zero) {
  ForEachChunk(
      pointers, sizes, count, threads,
      [zero](const float* __restrict g, float*, float* __restrict m, float*, int64_t size) {
        for (int64_t i = 0; i < size; ++i) m[i] += zero * g[i];
      });
}

// The gradients and weights are only read, and with kMoments so are the moments.
template <bool kMoments>
void Measure(float* const* pointers, const int64_t* sizes, int64_t count, int64_t threads, float) {
  ForEachChunk(pointers, sizes, count, threads,
               [](float* g, float* w, float* m, float* v, int64_t size) {
                 const auto at = [](const float* x, int64_t i) {
                   return reinterpret_cast<const uint32_t*>(x)[i];
                 };
                 uint32_t bits = 0;
                 for (int64_t i = 0; i < size; ++i)
                   bits |= at(g, i) | at(w, i) | (kMoments ? at(m, i) | at(v, i) : 0);
                 sink.store(bits, std::memory_order_relaxed);
               });
}

#define FLOOR(name, ...)                                                            \
  extern "C" void name(float* const* pointers, const int64_t* sizes, int64_t count, \
                       int64_t threads, float zero) {                               \
    __VA_ARGS__(pointers, sizes, count, threads, zero);                             \
  }

FLOOR(update_floor, Update<true, true>)
FLOOR(m_floor, Update<true, false>)
FLOOR(v_floor, Update<false, true>)
FLOOR(weight_floor, Update<false, false>)
FLOOR(measure_floor, Measure<false>)
FLOOR(measure_all_floor, Measure<true>)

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

// Some rows of each table. `rows` holds, for each, `length` ids without repeats and then -1s. Every
// row of the gradients is read, and those of the weights and of `slots` slots are read and written.
extern "C" void rows_floor(float* const* pointers, const int64_t* rows, int64_t tables,
                           int64_t length, int64_t width, int64_t slots, int64_t thread_count,
                           float zero) {
  constexpr int64_t kAhead = 8, kRows = 1024;
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t first; (first = next.fetch_add(kRows)) < tables * length;) {
      float* const* p = pointers + 4 * (first / length);
      for (int64_t i = first; i < first + kRows; ++i) {
        const float* __restrict g = p[0] + i % length * width;
        const int64_t later = i + kAhead < first + kRows ? rows[i + kAhead] : -1;
        for (int k = 1; k <= 1 + slots && rows[i] >= 0; ++k) {
          for (int64_t j = 0; j < width && later >= 0; j += 16)
            __builtin_prefetch(p[k] + later * width + j);
          float* __restrict to = p[k] + rows[i] * width;
          for (int64_t j = 0; j < width; ++j) to[j] += zero * g[j];
        }
        uint32_t bits = 0;
        for (int64_t j = 0; j < width && rows[i] < 0; j += 16)
          bits |= reinterpret_cast<const uint32_t*>(g)[j];
        if (bits == 1) sink.store(bits, std::memory_order_relaxed);
      }
    }
  };
  std::vector<std::thread> threads;
  for (int64_t t = 1; t < thread_count; ++t) threads.emplace_back(work);
  work();
  for (std::thread& thread : threads) thread.join();
}
