// The pictures of the HTML report, each a <figure> with inline SVG, or empty if there is nothing to
// show. Their size is bounded whatever the size of the case or the run.
#pragma once

#include <span>
#include <string>

#include "verify/report/standing.h"

namespace lastbit {

// Error over allowance, for each token and head.
std::string HeatMap(const CaseResult& result);

// Each token's worst error over allowance, against the keys that it sees.
std::string LengthPlot(std::span<const CaseResult> results);

// The terms of one element's allowance.
std::string BudgetBars(const CaseResult& result);

// One square for each case, beside the name of its family.
std::string VerdictMap(std::span<const CaseResult> results);

std::string_view ColourOf(Standing standing);

}  // namespace lastbit
