// The search for the faults whose replay explains a kernel's outputs.
#pragma once

#include "verify/engine/fault.h"
#include "verify/ops/attention/faults/call_context.h"

namespace lastbit {

// Replays a few failing and a few passing tiles of rows, within a fixed allowance of work. If the
// context's own recipe explains nothing, other tiles and splits are tried, which changes `context`.
// Adds the suspects to `matches`, and says there if the allowance cut the search short.
void FindSuspects(CallContext& context, const Failure& failure, std::span<const float> row_ratios,
                  const Contract& contract, int threads, CatalogueMatches& matches);

}  // namespace lastbit
