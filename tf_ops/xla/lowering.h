#ifndef FUSEDOPT_TF_OPS_XLA_LOWERING_H_
#define FUSEDOPT_TF_OPS_XLA_LOWERING_H_

#include <cstdint>

#include "tf_ops/core/job.h"
#include "tf_ops/versions.h"  // Before any header of XLA.
#include "xla/ffi/api/c_api.h"

namespace fusedopt::custom_call {

struct Backend {
  const char* device;    // TensorFlow's name for compiling to it.
  const char* platform;  // XLA's name for it.
  XLA_FFI_Handler* handler;
  int64_t (*scratch_bytes)(const Job&);
};

// Has TensorFlow lower every op to a call of `backend`'s handler. It returns a value so that it can
// initialize a static variable.
bool Register(const Backend& backend);

}  // namespace fusedopt::custom_call

#endif  // FUSEDOPT_TF_OPS_XLA_LOWERING_H_
