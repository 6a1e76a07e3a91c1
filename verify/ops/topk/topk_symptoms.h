#pragma once

#include "emulator/case/case.h"
#include "verify/engine/result.h"
#include "verify/engine/symptom.h"

namespace lastbit {

struct Profile;

// What the failed lists hold that they should not, and which keys they lack.
std::vector<Symptom> TopkSymptoms(const Case& failed, const CaseResult& result,
                                  const Profile& profile);

}  // namespace lastbit
