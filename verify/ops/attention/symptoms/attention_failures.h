#pragma once

#include "verify/engine/failure_model.h"

namespace lastbit {

const FailureModel& AttentionFailureModel();

}  // namespace lastbit
