#include "verify/report/text_report.h"

#include <algorithm>
#include <cctype>

#include "verify/report/markup.h"
#include "verify/report/standing.h"

namespace lastbit {
namespace {

// Later lines are indented, so that no message can pass for a verdict of its own.
std::string Indented(std::string_view text, size_t indent) {
  std::string lines;
  for (const char letter : Printable(text)) {
    lines += letter;
    if (letter == '\n') lines.append(indent, ' ');
  }
  return lines;
}

}  // namespace

std::string DetailsText(std::span<const Detail> details) {
  size_t width = 0;
  for (const Detail& detail : details) width = std::max(width, detail.label.size());
  std::string text;
  for (const Detail& detail : details) {
    text +=
        Text("  {:<{}}  {}\n", Indented(detail.label, 2), width, Indented(detail.text, width + 4));
  }
  return text;
}

std::string CaseText(const CaseResult& result) {
  std::string verdict(Name(StandingOf(result)));
  std::transform(verdict.begin(), verdict.end(), verdict.begin(),
                 [](unsigned char letter) { return std::toupper(letter); });
  const bool judged = result.verdict != Verdict::kError && result.verdict != Verdict::kSkipped;
  const std::string_view judge = result.judge == JudgeKind::kCuda ? ", CUDA judge" : "";
  const std::string standard =
      judged ? Text(" [{}, {}{}]", Name(result.tier), result.profile, judge) : "";
  std::string text =
      Indented(Text("{} {}{}: {}", verdict, OneLine(result.name), standard, result.summary), 4);
  text += '\n';
  if (!result.details.empty()) text += Text("\n{}\n", DetailsText(result.details));
  for (const std::string& note : result.notes) text += Text("  note: {}\n", Indented(note, 4));
  if (!result.details.empty() && !result.notes.empty()) text += '\n';
  return text;
}

std::string RunText(std::span<const CaseResult> results) {
  const auto count = [&](Standing standing) {
    return std::ranges::count(results, standing, StandingOf);
  };
  using enum Standing;
  std::string text = Text("{} passed, {} failed", count(kPass), count(kFail));
  if (count(kUnexpectedPass) > 0) text += Text(", {} passed unexpectedly", count(kUnexpectedPass));
  for (const Standing standing : {kError, kKnownFailure}) {
    if (count(standing) > 0) text += ", " + Count(count(standing), Name(standing));
  }
  for (const Standing standing : {kInconclusive, kSkipped}) {
    if (count(standing) > 0) text += Text(", {} {}", count(standing), Name(standing));
  }
  if (RunVerdict(results) == Verdict::kError && count(kError) == 0) {
    text += ": no case passed, so nothing is verified";
  }
  return text + '\n';
}

}  // namespace lastbit
