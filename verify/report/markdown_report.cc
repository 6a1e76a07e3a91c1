#include "verify/report/markdown_report.h"

#include "verify/report/findings_report.h"
#include "verify/report/markup.h"
#include "verify/report/standing.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

// A comment holds 65536 characters. The rest is left for whatever the summary is pasted into.
constexpr size_t kLargestSummary = 60000;
constexpr size_t kMostRows = 20;
constexpr size_t kMostInFull = 5;
constexpr size_t kMostGroups = 8;
constexpr size_t kLongestCell = 200;
constexpr size_t kLongestCase = 3000;

std::string FailuresTable(const Cases& failures) {
  if (failures.empty()) return "";
  std::string table =
      "| Case | Verdict | Error / allowance | Likeliest cause |\n|---|---|--:|---|\n";
  for (const CaseResult* result : std::span(failures).first(std::min(failures.size(), kMostRows))) {
    const std::string cause = result->PassesUnexpectedly() ? "Remove it from the known failures."
                              : result->diagnosis.empty()  ? MarkdownCell(result->summary)
                                                          : MarkdownCell(result->diagnosis.front());
    table += Text("| {} | {} | {} | {} |\n", MarkdownCell(result->name), Name(StandingOf(*result)),
                  result->verdict == Verdict::kError ? "" : RatioText(result->worst_ratio), cause);
  }
  if (failures.size() > kMostRows) table += Text("\nAnd {} more.\n", failures.size() - kMostRows);
  return table;
}

// <pre> starts a block of its own, since only that kind of block runs on past an empty line.
std::string InFull(const CaseResult& result) {
  return Text("<details><summary><code>{}</code></summary>\n\n<pre>{}</pre>\n\n</details>\n",
              Markup(OneLine(Clipped(result.name, kLongestCell))),
              Markup(Clipped(CaseText(result), kLongestCase)));
}

std::string GroupList(std::string_view heading, std::span<const CaseGroup> groups) {
  if (groups.empty()) return "";
  std::string list = Text("**{}**\n\n", heading);
  for (const auto& [text, cases] : groups.first(std::min(groups.size(), kMostGroups))) {
    list +=
        Text("- {}{}: {}\n", MarkdownCell(cases[0]->name),
             cases.size() > 1 ? Text(" and {} more", cases.size() - 1) : "", MarkdownCell(text));
  }
  if (groups.size() > kMostGroups) {
    list += Text("- {}\n", Count(std::ssize(groups) - kMostGroups, "other reason"));
  }
  return list;
}

std::vector<std::string> Blocks(const RunRecord& run) {
  const auto those = [&](Standing standing) { return CasesThatAre(standing, run.results); };
  std::vector<std::string> blocks = {
      Text("## lastbit: {}\n", Name(run.Outcome())),
      Text("{}: {}", MarkdownCell(run.subject), RunText(run.results))};
  if (!run.stopped.empty()) {
    blocks.push_back(Text("**The run stopped early:** {}\n", MarkdownCell(run.stopped)));
  }
  blocks.push_back(FindingsMarkdown(run.findings));
  if (!run.coverage.shortfall.empty()) {
    blocks.push_back(Text("**Too little is covered:** {}\n", MarkdownCell(run.coverage.shortfall)));
  }
  blocks.push_back(MarkdownDetails("Covered by " + run.coverage.Share(), run.coverage.Lines()));
  blocks.push_back(MarkdownDetails("The run", run.origin.Lines()));
  Cases failures;
  for (const Standing standing : {Standing::kFail, Standing::kUnexpectedPass, Standing::kError}) {
    for (const CaseResult* result : those(standing)) failures.push_back(result);
  }
  blocks.push_back(FailuresTable(failures));
  for (size_t i = 0; i < std::min(failures.size(), kMostInFull); ++i) {
    blocks.push_back(InFull(*failures[i]));
  }
  if (const Cases passes = those(Standing::kPass); !passes.empty() && passes[0]->worst_ratio > 0) {
    blocks.push_back(Text("The closest pass used {} of its allowance: {}\n",
                          RatioText(passes[0]->worst_ratio), MarkdownCell(passes[0]->name)));
  }
  blocks.push_back(
      GroupList("Known failures", Grouped(those(Standing::kKnownFailure), KnownReasonOf)));
  blocks.push_back(
      GroupList("Inconclusive", GroupedByWording(those(Standing::kInconclusive), SummaryOf)));
  blocks.push_back(GroupList("Skipped", Grouped(those(Standing::kSkipped), SummaryOf)));
  for (const std::string& warning : run.warnings)
    blocks.push_back(Text("Warning: {}\n", MarkdownCell(warning)));
  return blocks;
}

}  // namespace

std::string MarkdownCell(std::string_view text) {
  return text.empty() ? "" : MarkdownCode(Clipped(text, kLongestCell));
}

std::string MarkdownDetails(std::string_view heading, std::span<const Detail> lines) {
  if (lines.empty()) return "";
  return Text("<details><summary>{}</summary>\n\n<pre>{}</pre>\n\n</details>\n", heading,
              Markup(Clipped(DetailsText(lines), kLongestCase)));
}

std::string MarkdownReport(const RunRecord& run) { return MarkdownSummary(Blocks(run)); }

std::string MarkdownSummary(const std::vector<std::string>& blocks) {
  constexpr std::string_view kCut = "The rest is left out, to fit a comment.\n";
  std::string summary;
  for (const std::string& block : blocks) {
    if (summary.size() + block.size() + kCut.size() >= kLargestSummary) return summary.append(kCut);
    if (!block.empty()) summary += block + '\n';
  }
  return summary;
}

}  // namespace lastbit
