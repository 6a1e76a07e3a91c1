// The engines' own fields that have more than one right value, or that are not integers.
#pragma once

#include <optional>
#include <vector>

#include "verify/ops/metadata/check.h"

namespace lastbit {

// What is wrong in the case's field `name`. Nothing at all, not even an empty list, if it is a
// field to be compared with the built one.
std::optional<std::vector<MetadataFinding>> CheckByRule(const Case& source, const Batch& batch,
                                                        const BatchFields& built,
                                                        const std::string& name);

}  // namespace lastbit
