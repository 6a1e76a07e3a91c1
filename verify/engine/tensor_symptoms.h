// How one output differs from the right one, whatever the op.
#pragma once

#include "emulator/case/tensor.h"
#include "verify/engine/result.h"
#include "verify/engine/symptom.h"

namespace lastbit {

// `before` is what an output that is updated in place held before the call, or null. `result` is
// the call's verdict.
std::vector<Symptom> TensorSymptoms(const std::string& name, const Tensor& given,
                                    const Tensor& right, const Tensor* before,
                                    const CaseResult& result);

}  // namespace lastbit
