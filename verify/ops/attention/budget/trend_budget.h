// The trend budgets of a tile's rows.
#pragma once

#include "verify/ops/attention/budget/formulas/trend_budget.h"
#include "verify/ops/attention/budget/trend.h"

namespace lastbit {

// For each row of a measured budget. `errors` is laid out [lane][channel].
std::vector<RowTrendBudgets> TrendBudgetsOf(const TileBudget& budget,
                                            std::span<const double> errors);

}  // namespace lastbit
