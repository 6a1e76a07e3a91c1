// Reports of runs too large to make in a test of the command.
#include <gtest/gtest.h>

#include "support/random.h"
#include "verify/report/html_report.h"
#include "verify/report/markdown_report.h"
#include "verify/report/plots.h"

namespace lastbit {
namespace {

CaseResult Scattered(Verdict verdict, int64_t tokens, int heads, Random& random) {
  CaseResult result;
  result.name = Text("crossed-{:016x}-causal-fp8", random.Bits());
  result.verdict = verdict;
  result.summary = "7435 of 40960 outputs are outside the error budget";
  result.row_width = heads;
  const double largest = verdict == Verdict::kFail ? 2 : 0;
  for (int64_t row = 0; row < tokens * heads; ++row) {
    result.row_ratios.push_back(static_cast<float>(std::pow(10, random.Uniform(-2, largest))));
  }
  for (int64_t token = 0; token < tokens; ++token) {
    result.token_lengths.push_back(random.Between(0, 1 << random.Between(0, 20)));
  }
  return result;
}

TEST(Reports, ThePageOfALongRunIsSmallAndNamesEveryCase) {
  Random random(1);
  RunRecord run;
  for (int i = 0; i < 4000; ++i) {
    run.results.push_back(Scattered(i % 2 == 0 ? Verdict::kFail : Verdict::kPass, 8, 16, random));
  }
  const std::string page = HtmlReport(run);
  EXPECT_LT(page.size(), 500'000U);
  for (size_t i = 0; i < run.results.size(); i += 37) {
    EXPECT_NE(page.find(run.results[i].name), std::string::npos);
  }
}

TEST(Reports, ALargeCaseIsSmallAndItsOneBadRowStillShows) {
  Random random(2);
  CaseResult result = Scattered(Verdict::kPass, 2560, 128, random);
  const std::string failing_cells = R"(<path stroke="#f47d35" d=")";
  EXPECT_EQ(HeatMap(result).find(failing_cells), std::string::npos);
  result.row_ratios[1234 * 128 + 77] = 5;  // A cell is 20 tokens and 4 heads.
  EXPECT_NE(HeatMap(result).find(failing_cells + "M61 19h1\""), std::string::npos);
  EXPECT_LT(HtmlFragment(result).size(), 100'000U);
}

TEST(Reports, TheSummaryFitsAComment) {
  RunRecord run;
  for (int i = 0; i < 400; ++i) {
    CaseResult& result = run.results.emplace_back();
    result.verdict = Verdict::kFail;
    result.name = result.summary = std::string(5000, '&');
  }
  const std::string summary = MarkdownReport(run);
  EXPECT_LT(summary.size(), 65536U);
  EXPECT_NE(summary.find("400 failed"), std::string::npos);
}

}  // namespace
}  // namespace lastbit
