#include "tf_ops/core/norms/norms.h"

#include <algorithm>

namespace fusedopt {
namespace {

// Neighbouring axes that are all reduced, or all kept.
struct Group {
  int64_t size;
  bool reduced;
};

// Leaves out axes of size 1, and joins the rest where it can.
std::vector<Group> Simplify(const std::vector<Group>& axes) {
  std::vector<Group> groups;
  for (const Group& axis : axes) {
    if (axis.size == 1) continue;
    if (groups.empty() || groups.back().reduced != axis.reduced)
      groups.push_back({1, axis.reduced});
    groups.back().size *= axis.size;
  }
  return groups;
}

bool IsReduced(const Group& group) { return group.reduced; }

// Sets the view for a pass over the longest reduced group, which leaves the least for the next.
void ReduceLongest(std::vector<Group>& groups, Pass& pass) {
  if (std::none_of(groups.begin(), groups.end(), IsReduced))
    groups.insert(groups.begin(), {1, true});
  const auto longest = std::max_element(groups.begin(), groups.end(), [](Group a, Group b) {
    return a.reduced == b.reduced ? a.size < b.size : b.reduced;
  });
  pass.outer = pass.inner = 1;
  for (auto at = groups.begin(); at != groups.end(); ++at) {
    if (at != longest) (at < longest ? pass.outer : pass.inner) *= at->size;
  }
  pass.length = longest->size;
  longest->size = pass.Chunks();
  groups = Simplify(groups);
}

}  // namespace

void Norms::Add(const Buffer& x, const std::vector<bool>& reduced, void* to, DType to_dtype) {
  std::vector<Group> groups;
  for (int64_t d = 0; d < x.shape.size; ++d) {
    if (x.shape[d] == 0 && !reduced[d]) return;
    // The other axes of an empty tensor may have a product that overflows.
    if (x.size > 0 || !reduced[d]) groups.push_back({x.shape[d], reduced[d]});
  }
  if (x.size == 0) groups.push_back({0, true});
  groups = Simplify(groups);

  Planned next = {{x.data, to, x.dtype, to_dtype}, -1, -1};
  for (size_t stage = 0;; ++stage) {
    ReduceLongest(groups, next.pass);
    if (stage == stages_.size()) stages_.emplace_back();
    Planned& planned = stages_[stage].emplace_back(next);
    if (std::none_of(groups.begin(), groups.end(), IsReduced)) return;
    planned.to = next.from = scratch_size_;
    planned.pass.to_dtype = next.pass.from_dtype = DType::kFloat64;
    scratch_size_ += planned.pass.Outputs();
  }
}

}  // namespace fusedopt
