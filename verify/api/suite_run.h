// Holding a live kernel to a recipe on the quick suite, and keeping what a better recipe needs.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "verify/engine/kernel.h"
#include "verify/identify/identify.h"
#include "verify/profile/clauses.h"

namespace lastbit {

struct SuiteRun {
  SuiteTally tally;
  std::set<int> widths;             // Of the queries of trials that passed.
  std::vector<Sample> matching;     // A few tiles of the trials that passed,
  std::vector<Sample> differing;    // and of those that only the recipe gets wrong.
  std::vector<Clause> conventions;  // Undeclared ones, which would excuse some of the wrong trials.
};

// Runs the trials of `op`. `open` is called once for each of up to `threads` kernels that share
// them, since compiling takes most of the time. The result does not depend on their number.
SuiteRun RunQuickExactly(const std::function<std::unique_ptr<Kernel>()>& open,
                         const std::string& op, const Profile& profile, int threads);

}  // namespace lastbit
