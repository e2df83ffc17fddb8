#ifndef FUSEDOPT_TF_OPS_CPU_FLUSH_DENORMALS_H_
#define FUSEDOPT_TF_OPS_CPU_FLUSH_DENORMALS_H_

#include <cstdint>

namespace fusedopt::cpu {

// While it lives, this thread rounds to nearest and treats denormals as zero. TensorFlow's pool
// threads do so anyway but a caller's may not, and a result must not depend on who computed it.
// It also keeps the moments of idle weights from settling on denormals, which are slow.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(Get()) { Set(kMode); }
  ~FlushDenormals() { Set(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
#if defined(__aarch64__)
  using Register = uint64_t;
  static constexpr Register kMode = 1 << 24;  // FPCR.FZ
  static Register Get() {
    Register value;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void Set(Register value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#else
  using Register = uint32_t;
  static constexpr Register kMode = 0x8000 | 0x1f80 | 0x40;  // MXCSR: FTZ, no traps, DAZ
  static Register Get() { return __builtin_ia32_stmxcsr(); }
  static void Set(Register value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }
#endif

  const Register saved_;
};

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_TF_OPS_CPU_FLUSH_DENORMALS_H_
