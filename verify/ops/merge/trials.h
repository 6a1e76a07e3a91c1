// The input families and faults of the merge of states.
#pragma once

#include "verify/engine/step.h"

namespace lastbit {

std::vector<Family> MergeFamilies();
std::vector<SizedFamily> MergeSizes();
std::vector<StepFault> MergeFaults();

}  // namespace lastbit
