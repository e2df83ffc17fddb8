// Declares every rule. The build defines FUSEDOPT_RULES as FUSEDOPT_EACH(name) for each name in
// rules/catalog.bzl. Only the three tables of rules include this file, and none includes a rule.
#ifndef FUSEDOPT_TF_OPS_CORE_CATALOG_H_
#define FUSEDOPT_TF_OPS_CORE_CATALOG_H_

#define FUSEDOPT_EACH(name)  \
  namespace fusedopt::name { \
  template <typename Real>   \
  struct Rule;               \
  }
FUSEDOPT_RULES
#undef FUSEDOPT_EACH

#endif  // FUSEDOPT_TF_OPS_CORE_CATALOG_H_
