#pragma once

#include <span>
#include <string>

#include "verify/result.h"

namespace lastbit {

// The report of docs/command.md, schema 1.
std::string JsonReport(std::span<const CaseResult> results);

}  // namespace lastbit
