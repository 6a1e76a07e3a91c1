#include "verify/report/html_report.h"

#include <algorithm>

#include "verify/report/findings_report.h"
#include "verify/report/markup.h"
#include "verify/report/plots.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

// How many cases of each standing are drawn, and how many more are described. The rest are named.
constexpr size_t kMostDrawn = 12;
constexpr size_t kMostDescribed = 50;
constexpr size_t kMostOthers = 5;  // Known failures and inconclusive cases.
constexpr size_t kOpenFailures = 3;
constexpr size_t kLongestText = 4000;

// Every rule is scoped, since a fragment shares its page.
constexpr std::string_view kStyle = R"(<style>
.lastbit{font:14px/1.45 system-ui,sans-serif;color:#1d232b;text-align:left;max-width:1480px;margin:0 auto}
.lastbit h1{font-size:22px;margin:20px 0 4px}
.lastbit h2{font-size:16px;margin:26px 0 8px}
.lastbit p{margin:6px 0;overflow-wrap:anywhere}
.lastbit code,.lastbit pre,.lastbit dd,.lastbit .names{font:12.5px/1.5 ui-monospace,"DejaVu Sans Mono",monospace;color:inherit;background:none;white-space:pre-wrap;overflow-wrap:anywhere}
.lastbit pre{background:#f1f3f6;border-radius:4px;padding:8px 10px;margin:8px 0;user-select:all}
.lastbit .rerun:before{content:"Rerun:  ";color:#5a6472}
.lastbit .card{background:#fff;border:1px solid #d9dee5;border-radius:6px;padding:9px 14px;margin:6px 0}
.lastbit summary{cursor:pointer;display:list-item;overflow-wrap:anywhere}
.lastbit .badge{color:#fff;border-radius:4px;padding:2px 7px;font-size:.8em;font-weight:700;text-transform:uppercase;white-space:nowrap;vertical-align:1px}
.lastbit .dim,.lastbit dt,.lastbit figcaption{color:#5a6472}
.lastbit .cause{background:#fff6e5;border-left:3px solid #e8962e;padding:6px 10px;margin:8px 0}
.lastbit dl{display:grid;grid-template-columns:max-content 1fr;gap:0 14px;align-items:baseline;margin:10px 0}
.lastbit dt,.lastbit dd{margin:0;padding:0;width:auto;float:none;font-weight:400}
.lastbit .plots{display:flex;flex-wrap:wrap;gap:10px 24px;margin:10px 0 4px}
.lastbit figure{flex:1 1 340px;max-width:600px;margin:0}
.lastbit figcaption{font-size:12px}
.lastbit figcaption b{display:block;font-size:13px;color:#1d232b}
.lastbit figcaption:after{content:"\a0"}
.lastbit svg{width:100%;height:auto}
.lastbit .names{columns:400px;margin-top:8px}
</style>)";

std::string Shown(std::string_view text) { return Markup(Clipped(text, kLongestText)); }

std::string Badge(Standing standing) { return HtmlBadge(standing, Name(standing)); }

std::string Plots(const std::string& figures) {
  return figures.empty() ? "" : Text(R"(<div class="plots">{}</div>)", figures);
}

std::string DetailsAndNotes(const CaseResult& result) {
  std::string html;
  if (!result.diagnosis.empty()) {
    html += Text(R"(<p class="cause">Diagnosis, likeliest first: <b>{}</b></p>)",
                 Shown(Join(result.diagnosis, ", ")));
  }
  std::vector<Detail> details = result.details;
  std::erase_if(details, [&](const Detail& detail) { return detail.text == result.rerun; });
  html += HtmlDetails(details);
  for (const std::string& note : result.notes) html += Text("<p>{}</p>", Shown(note));
  return html;
}

enum class Depth { kDescribed, kDrawn, kOpen };

std::string Card(const CaseResult& result, Depth depth) {
  std::string html = Text(R"(<details class="card"{}><summary>{} <b>{}</b> {})",
                          depth == Depth::kOpen ? " open" : "", Badge(StandingOf(result)),
                          Shown(OneLine(result.name)), Shown(result.summary));
  if (!result.profile.empty()) {
    html += Text(R"( <span class="dim">[{}, {}]</span>)", Name(result.tier), Shown(result.profile));
  }
  html += "</summary>" + DetailsAndNotes(result);
  if (depth != Depth::kDescribed) {
    html += Plots(HeatMap(result) + LengthPlot({&result, 1}) + BudgetBars(result));
  }
  if (!result.rerun.empty()) html += Text(R"(<pre class="rerun">{}</pre>)", Markup(result.rerun));
  return html + "</details>\n";
}

std::string NameList(std::string_view title, std::span<const CaseResult* const> cases) {
  std::string lines;
  for (const CaseResult* result : cases) {
    const bool judged = result->verdict != Verdict::kSkipped && result->verdict != Verdict::kError;
    if (judged) lines += Text("{:>8}  ", RatioText(result->worst_ratio));
    lines += Shown(OneLine(result->name)) + '\n';
  }
  return Text(R"(<details class="card"><summary>{}</summary><div class="names">{}</div></details>)",
              title, lines);
}

std::string Section(Standing standing, const Cases& cases) {
  constexpr std::array kHeadings = {"Failures",     "Listed as known failures, but passing",
                                    "Errors",       "Known failures",
                                    "Inconclusive", "Passes, the closest first",
                                    "Skipped"};
  std::string html = Text(R"(<h2>{} <span class="dim">{}</span></h2>)",
                          kHeadings[static_cast<size_t>(standing)], cases.size());
  if (standing == Standing::kSkipped) {
    for (const auto& [reason, group] : Grouped(cases, SummaryOf)) {
      html +=
          NameList(Text("<b>{}</b> {}", Count(std::ssize(group), "case"), Shown(reason)), group);
    }
    return html;
  }
  const bool is_urgent = standing <= Standing::kError;
  const bool is_pass = standing == Standing::kPass;
  const size_t open = is_urgent ? kOpenFailures : is_pass || cases.size() == 1 ? 1 : 0;
  const size_t cards = std::min(cases.size(), is_urgent ? kMostDescribed
                                              : is_pass ? kMostDrawn
                                                        : kMostOthers);
  for (size_t i = 0; i < cards; ++i) {
    html += Card(*cases[i], i < open         ? Depth::kOpen
                            : i < kMostDrawn ? Depth::kDrawn
                                             : Depth::kDescribed);
  }
  if (cards == cases.size()) return html;
  return html + NameList(Text("{} more", cases.size() - cards), std::span(cases).subspan(cards));
}

std::string Overview(const RunRecord& run) {
  std::string html = Text(R"(<h1>{} {}</h1><p class="dim">lastbit verify: <code>{}</code></p>)",
                          Badge(StandingOfVerdict(run.Outcome())), Markup(RunText(run.results)),
                          Shown(run.subject));
  if (!run.stopped.empty()) {
    html += Text(R"(<p class="cause"><b>The run stopped early:</b> {}</p>)", Shown(run.stopped));
  }
  html += FindingsHtml(run.findings);
  if (!run.coverage.shortfall.empty()) {
    html += Text(R"(<p class="cause"><b>Too little is covered:</b> {}</p>)",
                 Shown(run.coverage.shortfall));
  }
  html += Text(R"(<details class="card"><summary>Covered by {}</summary>{}</details>)",
               run.coverage.Share(), HtmlDetails(run.coverage.Lines()));
  for (const std::string& warning : run.warnings) html += Text("<p>{}</p>", Shown(warning));

  if (run.results.size() < 2) return html;
  return html + Text(R"(<div class="card">{}</div>)",
                     Plots(VerdictMap(run.results) + LengthPlot(run.results)));
}

}  // namespace

std::string HtmlFragment(const CaseResult& result, std::span<const RunFinding> findings) {
  return Text(R"(<div class="lastbit">{}{}{}</div>)", kStyle, FindingsHtml(findings),
              Card(result, Depth::kOpen));
}

std::string HtmlReport(const RunRecord& run) {
  std::string sections;
  for (const Standing standing : AllOf<Standing>()) {
    const Cases cases = CasesThatAre(standing, run.results);
    if (!cases.empty()) sections += Section(standing, cases);
  }
  return HtmlPage(Text("lastbit: {}", Name(run.Outcome())),
                  Overview(run) + sections + "<h2>The run</h2>" + HtmlDetails(run.origin.Lines()));
}

std::string HtmlBadge(Standing colour, std::string_view text) {
  return Text(R"(<span class="badge" style="background:{}">{}</span>)", ColourOf(colour), text);
}

std::string HtmlDetails(std::span<const Detail> lines) {
  std::string html;
  for (const auto& [label, text] : lines) {
    html += Text("<dt>{}</dt><dd>{}</dd>", Shown(label), Shown(text));
  }
  return html.empty() ? "" : Text("<dl>{}</dl>", html);
}

std::string HtmlPage(std::string_view title, std::string_view body) {
  return Text(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}</title>
{}</head>
<body style="background:#f6f7f9;margin:0 20px 40px"><main class="lastbit">
{}
</main></body></html>
)",
              title, kStyle, body);
}

}  // namespace lastbit
