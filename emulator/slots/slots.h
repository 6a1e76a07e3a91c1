// From positions in a request to slots in the cache.
#pragma once

#include "emulator/case/case.h"

namespace lastbit {

struct SlotProblem {
  int64_t tokens = 0;
  int64_t k = 0;
  std::vector<int64_t> positions;  // [tokens][k]
  std::vector<int64_t> requests;   // Of each token.
  int64_t page_size = 1;
  int64_t page_stride = 1;  // Slots from one page to the next: more, if layers interleave.
  int64_t table_width = 0;
  std::vector<int64_t> block_table;
};

SlotProblem ResolveSlots(const Case& source);

// [tokens][k]. A position that is negative or beyond the table gives -1.
std::vector<int64_t> ConvertToSlots(const SlotProblem& problem);

}  // namespace lastbit
