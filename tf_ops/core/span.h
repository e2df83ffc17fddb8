// A list that it does not own. Rules include only this: each is compiled several times, and the
// standard containers' headers would take longer than the rule.
#ifndef FUSEDOPT_TF_OPS_CORE_SPAN_H_
#define FUSEDOPT_TF_OPS_CORE_SPAN_H_

#include <cstdint>

namespace fusedopt {

template <typename T>
struct Span {
  const T* data = nullptr;
  int64_t size = 0;

  const T& operator[](int64_t i) const { return data[i]; }
  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  bool empty() const { return size == 0; }
};

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_SPAN_H_
