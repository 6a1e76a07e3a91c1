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
// If it also fails the same rows by about as much, they are the result's known defect.
void NoteKnownDefects(const Op& op, const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution, CaseResult& result);

}  // namespace lastbit
