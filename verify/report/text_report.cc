#include "verify/report/text_report.h"

#include <algorithm>
#include <cctype>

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
  std::string verdict(Name(result.verdict));
  std::transform(verdict.begin(), verdict.end(), verdict.begin(),
                 [](unsigned char letter) { return std::toupper(letter); });
  const bool judged = result.verdict != Verdict::kError && result.verdict != Verdict::kSkipped;
  const std::string standard = judged ? Text(" [{}, {}]", Name(result.tier), result.profile) : "";
  std::string text =
      Indented(Text("{} {}{}: {}", verdict, result.name, standard, result.summary), 4);
  text += '\n';
  if (!result.details.empty()) text += Text("\n{}\n", DetailsText(result.details));
  for (const std::string& note : result.notes) text += Text("  note: {}\n", Indented(note, 4));
  if (!result.details.empty() && !result.notes.empty()) text += '\n';
  return text;
}

std::string RunText(std::span<const CaseResult> results) {
  const auto count = [&](Verdict verdict) {
    return std::count_if(results.begin(), results.end(),
                         [&](const CaseResult& result) { return result.verdict == verdict; });
  };
  std::string text = Text("{} passed, {} failed", count(Verdict::kPass), count(Verdict::kFail));
  if (count(Verdict::kError) > 0) text += ", " + Count(count(Verdict::kError), "error");
  for (const Verdict verdict : {Verdict::kInconclusive, Verdict::kSkipped}) {
    if (count(verdict) > 0) text += Text(", {} {}", count(verdict), Name(verdict));
  }
  if (RunVerdict(results) == Verdict::kError && count(Verdict::kError) == 0) {
    text += ": no case passed, so nothing is verified";
  }
  return text + '\n';
}

}  // namespace lastbit
