// What can be said of failed rows that no guess explains, or that hold no numbers to explain.
#pragma once

#include "verify/engine/symptom.h"
#include "verify/ops/attention/symptoms/row.h"

namespace lastbit::symptoms {

// Rows that hold NaN or infinity, or else rows of zeros: what their inputs have in common. A size
// that the `passed` rows of their requests have too is no reason for NaN.
std::vector<Symptom> DescribeBrokenRows(const std::vector<Row>& rows,
                                        const std::vector<Row>& passed = {});

// Rows of finite numbers: whether those are a mix of the row's own values.
std::vector<Symptom> DescribeWrongRows(const RowReader& reader, const std::vector<Row>& rows);

// The kernel's LSE less the right one, in base e, if that is more than rounding. Else 0.
double LseError(const RowReader& reader, const Row& row);

// Rows whose output is right.
std::vector<Symptom> DescribeWrongLses(RowReader& reader, const std::vector<Row>& rows);

}  // namespace lastbit::symptoms
