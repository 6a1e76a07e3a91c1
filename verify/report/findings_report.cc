#include "verify/report/findings_report.h"

#include "support/text.h"
#include "verify/report/html_report.h"
#include "verify/report/markup.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

constexpr std::string_view kHowToDeclare =
    "If that is meant, declare it in the kernel's profile, or let lastbit calibrate write one:";

// A kernel's own message may be part of a summary.
std::string SummaryLine(const RunFinding& finding) {
  constexpr size_t kLongestSummary = 1000;
  return OneLine(Clipped(finding.summary, kLongestSummary));
}

// But for its rerun command.
std::vector<Detail> LinesOf(const RunFinding& finding) {
  constexpr size_t kLongestName = 200;
  std::vector<Detail> lines;
  if (!finding.cases.empty()) {
    const size_t more = finding.cases.size() - 1;
    lines.push_back({"seen in", OneLine(Clipped(finding.cases.front(), kLongestName)) +
                                    (more > 0 ? Text(" and {} more", more) : "")});
  }
  for (const std::string& sentence : finding.evidence)
    lines.push_back({&sentence == finding.evidence.data() ? "evidence" : "", sentence});
  if (!finding.fault.empty())
    lines.push_back(
        {"catalogue", Text("{} fits: see lastbit faults {}", finding.fault, finding.fault)});
  // A lone file has been named already.
  if (!finding.smallest.empty() && (finding.cases.size() > 1 || !finding.rerun.empty()))
    lines.push_back({"smallest case", Text("{} ({})", OneLine(finding.path), finding.smallest)});
  return lines;
}

std::string TomlLines(const RunFinding& finding, std::string_view indent) {
  std::string lines = Text("{}[contract]\n", indent);
  for (const std::string& key : finding.keys) lines += Text("{}{}\n", indent, key);
  return lines;
}

}  // namespace

std::string FindingsText(std::span<const RunFinding> findings) {
  std::string text;
  for (const RunFinding& finding : findings) {
    std::vector<Detail> lines = LinesOf(finding);
    if (!finding.rerun.empty()) lines.push_back({"run it with", finding.rerun});
    text += Text("FINDING {}\n{}", SummaryLine(finding), DetailsText(lines));
    if (!finding.keys.empty()) text += Text("  {}\n{}", kHowToDeclare, TomlLines(finding, "    "));
    text += '\n';
  }
  return text;
}

std::string FindingsMarkdown(std::span<const RunFinding> findings) {
  constexpr size_t kMostShown = 12;
  std::string text = findings.empty() ? "" : "**Findings**\n";
  for (const RunFinding& finding : findings.first(std::min(findings.size(), kMostShown))) {
    text += Text("\n- {}\n", MarkdownCode(SummaryLine(finding)));
    for (const auto& [label, line] : LinesOf(finding))
      text += Text("  - {}{}{}\n", label, label.empty() ? "" : ": ", MarkdownCode(line));
    if (!finding.rerun.empty()) text += Text("  - run it with: {}\n", MarkdownCode(finding.rerun));
    if (finding.keys.empty()) continue;
    text += Text("\n  {}\n  ```toml\n{}  ```\n", kHowToDeclare, TomlLines(finding, "  "));
  }
  if (findings.size() > kMostShown) text += Text("\nAnd {} more.\n", findings.size() - kMostShown);
  return text;
}

std::string FindingsHtml(std::span<const RunFinding> findings) {
  std::string html;
  for (const RunFinding& finding : findings) {
    html += Text(R"(<div class="cause"><p><b>{}</b></p>{})", Markup(SummaryLine(finding)),
                 HtmlDetails(LinesOf(finding)));
    if (!finding.rerun.empty())
      html += Text(R"(<pre class="rerun">{}</pre>)", Markup(finding.rerun));
    if (!finding.keys.empty()) {
      html += Text("<p>{}</p><pre>{}</pre>", kHowToDeclare, Markup(TomlLines(finding, "")));
    }
    html += "</div>";
  }
  return html;
}

}  // namespace lastbit
