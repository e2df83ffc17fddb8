// The arithmetic of each kind of norm. `D` is a double, or on the CPU a vector of them.
//
// A reducer has these members:
//   neutral       an element that changes no result
//   Of(x)         the partial result of one element
//   Merge(a, b)   that of two partial results
//   Norm(a)       the norm that a partial result stands for
#ifndef FUSEDOPT_TF_OPS_CORE_NORMS_REDUCERS_H_
#define FUSEDOPT_TF_OPS_CORE_NORMS_REDUCERS_H_

#include <type_traits>

#include "tf_ops/core/arithmetic.h"

namespace fusedopt {

// Order 2. In double, the square of a float32 can neither overflow nor vanish.
struct Squares {
  static constexpr double neutral = 0;

  template <typename D>
  FUSEDOPT_INLINE D Of(D x) const {
    return x * x;
  }
  template <typename D>
  FUSEDOPT_INLINE D Merge(D a, D b) const {
    return a + b;
  }
  template <typename D>
  FUSEDOPT_INLINE D Norm(D sum) const {
    return Sqrt(sum);
  }
};

// Order 1, or with `counts` order 0.
struct Magnitudes {
  static constexpr double neutral = 0;
  bool counts;

  template <typename D>
  FUSEDOPT_INLINE D Of(D x) const {
    return counts ? (x != 0 ? D{} + 1 : D{}) : Abs(x);
  }
  template <typename D>
  FUSEDOPT_INLINE D Merge(D a, D b) const {
    return a + b;
  }
  template <typename D>
  FUSEDOPT_INLINE D Norm(D sum) const {
    return sum;
  }
};

// The infinite order of the given sign. The least magnitude is the greatest negated one.
struct Extreme {
  double neutral, sign;

  template <typename D>
  FUSEDOPT_INLINE D Of(D x) const {
    return sign * Abs(x);
  }
  template <typename D>
  FUSEDOPT_INLINE D Merge(D a, D b) const {
    return a != a ? a : Max(a, b);
  }
  template <typename D>
  FUSEDOPT_INLINE D Norm(D extreme) const {
    return Abs(extreme);
  }
};

// Stands for scale^order * sum.
template <typename D>
struct Scaled {
  D scale, sum;
};

// Any finite order but 0. Powers are taken relative to the element whose own is largest, so none
// overflows, and those that vanish do not matter.
struct Powers {
  double neutral, order;

  template <typename D>
  FUSEDOPT_INLINE Scaled<D> Of(D x) const {
    return {Abs(x), D{} + 1};
  }

  template <typename D>
  FUSEDOPT_INLINE Scaled<D> Merge(Scaled<D> a, Scaled<D> b) const {
    const auto a_is_larger = a.scale > b.scale;
    const D large = a_is_larger ? a.scale : b.scale, small = a_is_larger ? b.scale : a.scale;
    const D large_sum = a_is_larger ? a.sum : b.sum, small_sum = a_is_larger ? b.sum : a.sum;
    // A NaN reaches the sum through this.
    const D ratio = small == large ? D{} + 1 : small / large;
    const D share = order == 2 ? ratio * ratio : Pow(ratio, fabs(order));
    if (order > 0) return {large, large_sum + share * small_sum};
    return {small, small_sum + share * large_sum};
  }

  template <typename D>
  FUSEDOPT_INLINE D Norm(Scaled<D> a) const {
    // Only 0 and infinity are their own doubles. The root of a sum could turn them into NaN.
    const D sum = a.scale + a.scale == a.scale ? a.sum / a.sum : a.sum;
    return a.scale * (order == 2 ? Sqrt(sum) : Pow(sum, 1 / order));
  }
};

template <typename Reducer, typename D = double>
using PartialOf = decltype(Reducer{}.Of(D{}));

// The partial result of no elements.
template <typename D, typename Reducer>
FUSEDOPT_INLINE PartialOf<Reducer, D> Nothing(const Reducer& reducer) {
  return reducer.Of(D{} + reducer.neutral);
}

// Calls `use` with the reducer that takes norms of this order over elements of type T.
template <typename T, typename Use>
FUSEDOPT_INLINE void WithReducer(double order, Use use) {
  const double neutral = order < 0 ? kInfinity : 0;
  if constexpr (!std::is_same_v<T, double>) {
    if (order == 2) return use(Squares{});
  }
  if (order == 0 || order == 1) return use(Magnitudes{order == 0});
  if (fabs(order) == kInfinity) return use(Extreme{neutral, order < 0 ? -1.0 : 1.0});
  use(Powers{neutral, order});
}

}  // namespace fusedopt

#endif  // FUSEDOPT_TF_OPS_CORE_NORMS_REDUCERS_H_
