// Changes one property of a scenario at a time, so that a run can test when a kernel fails.
#pragma once

#include <optional>

#include "verify/engine/abilities.h"
#include "verify/engine/call_facts.h"
#include "verify/ops/attention/suite/scenario.h"

namespace lastbit::suite {

// What one kernel takes.
struct ScenarioLimits {
  Abilities kernel;
  std::vector<Types> types;
  bool several_queries = false;
};

// Nothing if the scenario has no such property, or the kernel may lack what it would become.
std::optional<Scenario> Adjusted(Scenario scenario, const Adjustments& adjustments,
                                 const ScenarioLimits& limits);

}  // namespace lastbit::suite
