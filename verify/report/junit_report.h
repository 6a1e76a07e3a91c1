#pragma once

#include <string>

#include "verify/report/run_record.h"

namespace lastbit {

// JUnit XML. It holds a failure or an error exactly when the run did not pass.
std::string JunitReport(const RunRecord& run);

}  // namespace lastbit
