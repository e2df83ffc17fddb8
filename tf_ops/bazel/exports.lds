/* Ops and kernels register themselves on load; Python calls the fusedopt_ functions. */
{
  global: fusedopt_*;
  local: *;
};
