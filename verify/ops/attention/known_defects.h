// Defects that a recipe models, and that no contract allows.
#pragma once

#include <optional>
#include <string>

#include "emulator/attention/recipe.h"
#include "verify/engine/op.h"

namespace lastbit {

// A sentence that names them, if the recipe has any.
std::optional<std::string> KnownDefectsOf(const Recipe& recipe);

// Adds a note to a failure if the profile's replay fails the same case by those defects alone.
void NoteKnownDefects(const Op& op, const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution, CaseResult& result);

}  // namespace lastbit
