// The recipes that a profile gives the ops around attention.
#pragma once

#include "verify/profile/profile.h"

namespace lastbit {

inline const IndexerRecipe& RequireIndexerRecipe(const Profile& profile) {
  if (!profile.indexer) {
    Refuse("profile '{}' has no [indexer] recipe: choose one that has with --profile",
           profile.name);
  }
  return *profile.indexer;
}

// Of the attention inside a larger op: the profile's, or else a plain IEEE kernel's.
inline Recipe MiddleRecipe(const Profile& profile, const AttentionProblem& problem) {
  if (profile.recipe) return RequireRecipe(profile, problem);
  Recipe plain;
  plain.matrix_unit = MatrixUnit::kIeee;
  return plain;
}

}  // namespace lastbit
