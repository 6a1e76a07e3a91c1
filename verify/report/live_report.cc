#include "verify/report/live_report.h"

#include "verify/report/markup.h"
#include "verify/report/standing.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

constexpr int64_t kShownInFull = 5;
constexpr int64_t kShownInBrief = 25;
constexpr size_t kShownGroups = 8;

std::string GroupsText(std::string_view heading, std::span<const CaseGroup> groups) {
  if (groups.empty()) return "";
  std::vector<Detail> lines;
  size_t others = 0;
  for (const auto& [text, cases] : groups) {
    if (lines.size() == kShownGroups) {
      others += cases.size();
      continue;
    }
    lines.push_back({Text("{:4}", cases.size()),
                     Text("{}{}: {}", cases.size() > 1 ? "like " : "", cases[0]->name, text)});
  }
  if (others > 0) lines.push_back({Text("{:4}", others), "others, which --json lists"});
  return Text("{}\n{}", heading, DetailsText(lines));
}

}  // namespace

bool IsShownInFull(int64_t number) { return number <= kShownInFull; }

std::string FailureText(const CaseResult& result, int64_t number) {
  if (IsShownInFull(number)) return CaseText(result);
  if (number > kShownInBrief) {
    return number == kShownInBrief + 1 ? "... and more, which --json lists.\n" : "";
  }
  const std::string text = CaseText(result);
  return text.substr(0, text.find('\n') + 1);
}

std::string DigestText(std::span<const CaseResult> results) {
  const auto those = [&](Standing standing) { return CasesThatAre(standing, results); };
  const Cases passes = those(Standing::kPass);
  std::string text =
      GroupsText("Skipped", Grouped(those(Standing::kSkipped), SummaryOf)) +
      GroupsText("Inconclusive", GroupedByWording(those(Standing::kInconclusive), SummaryOf)) +
      GroupsText("Known failures", Grouped(those(Standing::kKnownFailure), KnownReasonOf)) +
      GroupsText("Notes on passes", GroupedByWording(passes, NotesOf));
  if (!passes.empty() && passes[0]->worst_ratio > 0) {
    text += Text("The closest pass used {:.2f} of its allowance: {}\n", passes[0]->worst_ratio,
                 OneLine(passes[0]->name));
  }
  return text;
}

}  // namespace lastbit
