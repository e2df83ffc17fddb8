// One tensor's share of a step, as numbered parts, whether its gradient is dense or sparse.
#ifndef FUSEDOPT_TF_OPS_CPU_TENSOR_WORK_H_
#define FUSEDOPT_TF_OPS_CPU_TENSOR_WORK_H_

#include <cstdint>

#include "tf_ops/core/step/step.h"
#include "tf_ops/cpu/loops.h"

namespace fusedopt::cpu {

// A part is a tile or, if the step is lazy, as many of the gradient's rows as would fill one.
class TensorWork {
 public:
  TensorWork(const Step& step, int64_t tensor);

  int64_t Elements() const { return lazy_ ? rows_.count * rows_.width : whole_.end; }
  int64_t Parts() const;

  SquareSums Measure(const Loops& loops, const Scalars& scalars, int64_t part) const;
  void Update(const Loops& loops, const Scalars& scalars, int64_t part) const;

 private:
  template <typename Use>
  void InDensePieces(int64_t part, Use use) const;
  void UpdateRows(const Loops& loops, const Scalars& scalars, int64_t part) const;

  const Tile whole_;
  const Rows rows_;
  const Format format_;
  const bool lazy_;
};

}  // namespace fusedopt::cpu

#endif  // FUSEDOPT_TF_OPS_CPU_TENSOR_WORK_H_
