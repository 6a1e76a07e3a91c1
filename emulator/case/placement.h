// Where a case's tensors lay in the kernel's memory. It changes no reference, and is recorded so
// that a failure which depends on addresses can be stored small and run again.
#pragma once

#include <optional>

#include "emulator/case/case.h"

namespace lastbit {

// Strides count whole rows, so that they hold for either form of a tensor: `q`, or `q_nope` and
// `q_pe`. Whatever lies between rows is poison.
struct Placement {
  // Metadata `q_strides` and `kv_strides`: "outer,inner". A query's axes are token and head, and a
  // cache's are page and key, or key and head in the op `attention`.
  struct Strides {
    int64_t outer;
    int64_t inner;
  };
  std::optional<Strides> query;
  std::optional<Strides> cache;

  // Tensor `page_ids` and metadata `page_count`: stored page i was page page_ids[i] of a cache of
  // page_count pages. Index tensors refer to the stored pages. Empty if all pages are stored.
  std::vector<int64_t> page_ids;
  int64_t page_count = 0;
};

Placement ReadPlacement(const Case& source);
void WritePlacement(const Placement& placement, Case& target);

}  // namespace lastbit
