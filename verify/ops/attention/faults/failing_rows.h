#pragma once

#include "verify/ops/attention/faults/call_context.h"

namespace lastbit {

// Says in a sentence which requests the failing rows are in. Empty if no row fails.
std::string FailingRowsText(const CallContext& context, std::span<const float> row_ratios);

}  // namespace lastbit
