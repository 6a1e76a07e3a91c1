#pragma once

#include <string>

#include "verify/report/run_record.h"

namespace lastbit {

// A summary for a pull request, short enough for one of GitHub's comments.
std::string MarkdownReport(const RunRecord& run);

}  // namespace lastbit
