// The merge of one row's partial results.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "emulator/attention/recipe.h"

namespace lastbit {

// Stands for the output `out * base^log` and the denominator `sum * base^log`, in the recipe's
// merge base. A normalised part has its LSE as `log`, and a sum of 1.
struct Part {
  std::vector<float> out;  // Empty counts as zeros.
  float log = -INFINITY;   // -inf if the part saw no key.
  float sum = 1;
};

// Fills `out`, unrounded, and returns the LSE in the merge base. At least one part saw a key.
// `sink` is a natural logit, below +inf, that is counted in the LSE and takes its share of the
// weight. `stored` is the format in which a pairwise merge keeps its running output. `out`
// may be only some of the `row_width` columns.
float MergeParts(const Recipe& recipe, std::span<const Part> parts, std::optional<float> sink,
                 const Format& stored, int row_width, std::span<float> out);

// Whether a sink is only added to the sum of the weights, and is no part of its own.
bool SinkJoinsMergeSum(const Recipe& recipe, int64_t parts);

}  // namespace lastbit
