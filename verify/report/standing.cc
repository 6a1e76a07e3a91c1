#include "verify/report/standing.h"

#include <algorithm>
#include <map>

namespace lastbit {
namespace {

std::vector<CaseGroup> GroupedBy(const Cases& cases,
                                 std::vector<std::string> (*texts)(const CaseResult&),
                                 std::string_view ignored_letters) {
  std::vector<CaseGroup> groups;
  std::map<std::string, size_t> places;
  for (const CaseResult* result : cases) {
    for (const std::string& text : texts(*result)) {
      std::string key = text;
      std::erase_if(
          key, [&](char letter) { return ignored_letters.find(letter) != std::string_view::npos; });
      const size_t place = places.try_emplace(key, groups.size()).first->second;
      if (place == groups.size()) groups.push_back({text, {}});
      groups[place].cases.push_back(result);
    }
  }
  std::stable_sort(groups.begin(), groups.end(), [](const CaseGroup& a, const CaseGroup& b) {
    return a.cases.size() > b.cases.size();
  });
  return groups;
}

}  // namespace

Standing StandingOfVerdict(Verdict verdict) { return Parse<Standing>("verdict", Name(verdict)); }

Standing StandingOf(const CaseResult& result) {
  if (result.FailsAsKnown()) return Standing::kKnownFailure;
  if (result.PassesUnexpectedly()) return Standing::kUnexpectedPass;
  return StandingOfVerdict(result.verdict);
}

Cases CasesThatAre(Standing standing, std::span<const CaseResult> results) {
  Cases cases;
  for (const CaseResult& result : results) {
    if (StandingOf(result) == standing) cases.push_back(&result);
  }
  if (standing == Standing::kPass) {
    std::stable_sort(cases.begin(), cases.end(), [](const CaseResult* a, const CaseResult* b) {
      return a->worst_ratio > b->worst_ratio;
    });
  }
  return cases;
}

std::vector<CaseGroup> Grouped(const Cases& cases,
                               std::vector<std::string> (*texts)(const CaseResult&)) {
  return GroupedBy(cases, texts, "");
}

std::vector<CaseGroup> GroupedByWording(const Cases& cases,
                                        std::vector<std::string> (*texts)(const CaseResult&)) {
  return GroupedBy(cases, texts, ".0123456789");
}

std::vector<std::string> SummaryOf(const CaseResult& result) { return {result.summary}; }
std::vector<std::string> NotesOf(const CaseResult& result) { return result.notes; }
std::vector<std::string> KnownReasonOf(const CaseResult& result) { return {result.known_failure}; }

std::string RatioText(double ratio) {
  if (ratio > 1 && ratio < 1.01) return "1.01";  // A failure must not read as 1.00.
  return ratio < 10 ? Text("{:.2f}", ratio) : Text("{:.3g}", ratio);
}

}  // namespace lastbit
