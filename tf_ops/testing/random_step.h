// A valid step over random host tensors, for the engines' tests.
#ifndef FUSEDOPT_TF_OPS_TESTING_RANDOM_STEP_H_
#define FUSEDOPT_TF_OPS_TESTING_RANDOM_STEP_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tf_ops/core/step/step.h"
#include "tf_ops/testing/random_tensors.h"

namespace fusedopt::testing {

inline constexpr int kVariants = 3;

// A rule's position in Rules().
int RuleCalled(const std::string& name);

// The step's input of that name.
Span<Buffer>& InputCalled(const std::string& name, Step& step);

// Every case of a rule that has loops of its own for most formats. Of the others, one for each
// loop and a third of those that share one. `format` is a position in kFormats.
bool IsWorthTrying(int rule, int format, int variant);

// Scalar inputs have one value for each tensor.
class RandomStep {
 public:
  // `variant` picks the options, the optional slots and inputs, and the seed.
  RandomStep(int rule, Format format, int variant, const std::vector<int64_t>& sizes);

  // Makes most gradients sparse, with repeated rows and padding. `width` divides every size.
  // It is `lazy` only if the rule may be.
  void MakeSparse(int64_t width, bool lazy);

  // Has a step of the last variant, which has accumulators, only add to them.
  void OnlyAccumulate() { step.hyperparameters[kAccumulated] = tensors_.Scalar(0); }

  std::string Name() const;

  // Of all that the step is to write, and of all that it is not.
  uint64_t WrittenDigest() const;
  uint64_t ReadDigest() const;

  Step step;

 private:
  // Of a factored rule, for the variables' present shapes.
  void MakeFactors();

  const int variant_;
  RandomTensors tensors_;
};

}  // namespace fusedopt::testing

#endif  // FUSEDOPT_TF_OPS_TESTING_RANDOM_STEP_H_
