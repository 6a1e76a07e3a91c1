#include "verify/report/live_report.h"

#include <algorithm>

#include "verify/report/text_report.h"

namespace lastbit {
namespace {

constexpr int64_t kShownInFull = 5;
constexpr int64_t kShownInBrief = 25;
constexpr size_t kShownGroups = 8;

struct Group {
  std::string key;
  std::string text;  // That of its first case, which is `first`.
  std::string first;
  int64_t count = 0;
};

// So that sentences which differ only in their figures are one group.
std::string WithoutNumbers(std::string text) {
  std::erase_if(text,
                [](char letter) { return letter == '.' || (letter >= '0' && letter <= '9'); });
  return text;
}

void Tally(const std::string& key, const std::string& text, const CaseResult& result,
           std::vector<Group>& groups) {
  auto group =
      std::find_if(groups.begin(), groups.end(), [&](const Group& one) { return one.key == key; });
  if (group == groups.end()) group = groups.insert(group, {key, text, result.name});
  ++group->count;
}

std::string GroupsText(std::string_view heading, std::vector<Group> groups) {
  if (groups.empty()) return "";
  std::stable_sort(groups.begin(), groups.end(),
                   [](const Group& a, const Group& b) { return a.count > b.count; });
  std::vector<Detail> lines;
  int64_t others = 0;
  for (const Group& group : groups) {
    if (lines.size() == kShownGroups) {
      others += group.count;
      continue;
    }
    lines.push_back({Text("{:4}", group.count),
                     Text("{}{}: {}", group.count > 1 ? "like " : "", group.first, group.text)});
  }
  if (others > 0) lines.push_back({Text("{:4}", others), "others, which --json lists"});
  return Text("{}\n{}", heading, DetailsText(lines));
}

}  // namespace

bool IsShownInFull(int64_t number) { return number <= kShownInFull; }

std::string FindingText(const CaseResult& result, int64_t number) {
  if (IsShownInFull(number)) return CaseText(result);
  if (number > kShownInBrief) {
    return number == kShownInBrief + 1 ? "... and more, which --json lists.\n" : "";
  }
  const std::string text = CaseText(result);
  return text.substr(0, text.find('\n') + 1);
}

std::string DigestText(std::span<const CaseResult> results) {
  std::vector<Group> skipped;
  std::vector<Group> inconclusive;
  std::vector<Group> notes;
  const CaseResult* closest = nullptr;
  for (const CaseResult& result : results) {
    const std::string& summary = result.summary;
    if (result.verdict == Verdict::kSkipped) Tally(summary, summary, result, skipped);
    if (result.verdict == Verdict::kInconclusive) {
      Tally(WithoutNumbers(summary), summary, result, inconclusive);
    }
    if (result.verdict != Verdict::kPass) continue;
    for (const std::string& note : result.notes) Tally(WithoutNumbers(note), note, result, notes);
    if (closest == nullptr || result.worst_ratio > closest->worst_ratio) closest = &result;
  }
  std::string text = GroupsText("Skipped", skipped) + GroupsText("Inconclusive", inconclusive) +
                     GroupsText("Notes on passes", notes);
  if (closest != nullptr && closest->worst_ratio > 0) {
    text += Text("The closest pass used {:.2f} of its allowance: {}\n", closest->worst_ratio,
                 Printable(closest->name));
  }
  return text;
}

}  // namespace lastbit
