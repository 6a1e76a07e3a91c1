// What stands in for a kernel whose profile has only a contract.
#pragma once

#include "verify/profile/profile.h"

namespace lastbit {

// The profile's recipe, or else a plain split-KV one that keeps its contract.
Recipe RecipeOrPlain(const Profile& profile, const AttentionProblem& problem);

}  // namespace lastbit
