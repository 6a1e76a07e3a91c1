// Judging a call whose tensors are in a GPU's memory, and stay there.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "support/parallel.h"
#include "verify/engine/error_figures.h"
#include "verify/engine/result.h"
#include "verify/profile/profile.h"

namespace lastbit {

struct Passed {
  CaseResult result;
  std::optional<ErrorStudy> study;
};

// The tensors named in `on_gpu` are in the memory of the execution's GPU. Nothing unless the case
// passes: every other outcome, bad input included, is explained from a copy on the host.
std::optional<Passed> PassInPlace(Case source, std::span<const std::string> on_gpu,
                                  const Profile& profile, Tier tier, const Execution& execution);

}  // namespace lastbit
