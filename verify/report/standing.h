// How reports sort and group a run's cases.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "verify/engine/result.h"

namespace lastbit {

// A verdict in the light of the known-failures file, the most urgent first.
enum class Standing {
  kFail,
  kUnexpectedPass,
  kError,
  kKnownFailure,
  kInconclusive,
  kPass,
  kSkipped
};
constexpr auto NamesOf(Standing) {
  return Names("fail", "unexpected pass", "error", "known failure", "inconclusive", "pass",
               "skipped");
}

Standing StandingOfVerdict(Verdict verdict);
Standing StandingOf(const CaseResult& result);

using Cases = std::vector<const CaseResult*>;

// In the order of the run, except that passes start with the closest.
Cases CasesThatAre(Standing standing, std::span<const CaseResult> results);

struct CaseGroup {
  std::string text;  // That of its first case.
  Cases cases;
};

// Groups cases by what `texts` says of each, the largest group first.
std::vector<CaseGroup> Grouped(const Cases& cases,
                               std::vector<std::string> (*texts)(const CaseResult&));

// For Grouped.
std::vector<std::string> SummaryOf(const CaseResult& result);
std::vector<std::string> NotesOf(const CaseResult& result);

std::vector<std::string> KnownReasonOf(const CaseResult& result);

// Likewise, but sentences that differ only in their figures are one group.
std::vector<CaseGroup> GroupedByWording(const Cases& cases,
                                        std::vector<std::string> (*texts)(const CaseResult&));

// "0.42", "1.3e+04" or "inf".
std::string RatioText(double ratio);

}  // namespace lastbit
