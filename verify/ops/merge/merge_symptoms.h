#pragma once

#include "emulator/case/case.h"
#include "verify/engine/result.h"
#include "verify/engine/symptom.h"

namespace lastbit {

struct Profile;

// The wrong ways to merge that give the failed rows.
std::vector<Symptom> MergeSymptoms(const Case& failed, const CaseResult& result,
                                   const Profile& profile);

}  // namespace lastbit
