// The indexer's input families and faults.
#pragma once

#include "verify/engine/step.h"

namespace lastbit {

FieldTable IndexerInputFields();

// A fused top-k takes the same inputs.
std::vector<Family> IndexerFamilies();
std::vector<SizedFamily> IndexerSizes();

// No span of keys ends before it starts.
bool HasForwardSpans(const Case& call);

std::vector<StepFault> IndexerFaults();

}  // namespace lastbit
