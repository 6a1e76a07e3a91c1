// The input families and faults of top-k.
#pragma once

#include "verify/engine/step.h"

namespace lastbit {

std::vector<Family> TopkFamilies();
std::vector<SizedFamily> TopkSizes();
std::vector<StepFault> TopkFaults();

}  // namespace lastbit
