// Compiled once per rule, after its header.
#include "tf_ops/core/step/descriptor.h"

namespace fusedopt {

template <>
const Descriptor* DescriptorOf<FUSEDOPT_RULE::Rule>() {
  return &FUSEDOPT_RULE::Rule<float>::kDescriptor;
}

}  // namespace fusedopt
