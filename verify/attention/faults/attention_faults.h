// The catalogue of attention faults, behind the interface that all ops share.
#pragma once

#include "verify/attention/faults/defect.h"

namespace lastbit {

const FaultModel& AttentionFaultModel();

// What lies behind an entry of that model's list.
const AttentionFault& MechanismOf(const Fault& fault);

// The defect may refer to `scene`.
Defect Plant(const Scene& scene, const PlantedFault& planted);

}  // namespace lastbit
