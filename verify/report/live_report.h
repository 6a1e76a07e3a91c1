// The terminal's account of a run of hundreds of trials.
#pragma once

#include <span>
#include <string>

#include "verify/engine/result.h"

namespace lastbit {

// Whether the `number`th failure or error of a run, counting from 1, is reported in full.
bool IsShownInFull(int64_t number);

// What to print for that failure or error: all of it, one line, or at last nothing.
std::string FailureText(const CaseResult& result, int64_t number);

// Skipped and inconclusive trials, known failures and the notes of passes, each grouped by its
// wording; then the pass that came closest to failing.
std::string DigestText(std::span<const CaseResult> results);

}  // namespace lastbit
