#include "verify/report/junit_report.h"

#include <map>

#include "verify/report/markup.h"
#include "verify/report/standing.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

constexpr size_t kLongestMessage = 1000;

// The child that marks a test case; none for a pass.
std::string_view ElementOf(Standing standing) {
  if (standing == Standing::kFail || standing == Standing::kUnexpectedPass) return "failure";
  if (standing == Standing::kError) return "error";
  return standing == Standing::kPass ? "" : "skipped";
}

std::string TestCase(const CaseResult& result) {
  const Standing standing = StandingOf(result);
  const std::string start =
      Text(R"(    <testcase classname="lastbit" name="{}")", Markup(OneLine(result.name)));
  if (standing == Standing::kPass) return start + "/>\n";
  const bool listed = result.FailsAsKnown() || result.PassesUnexpectedly();
  std::string message = listed ? result.known_failure : result.summary;
  if (listed || standing == Standing::kInconclusive)
    message.insert(0, Text("{}: ", Name(standing)));
  return Text("{0}>\n      <{1} type=\"{2}\" message=\"{3}\">{4}</{1}>\n    </testcase>\n", start,
              ElementOf(standing), Name(standing),
              Markup(Clipped(OneLine(message), kLongestMessage)),
              standing == Standing::kSkipped ? "" : Markup(CaseText(result)));
}

}  // namespace

std::string JunitReport(const RunRecord& run) {
  std::string cases;
  std::map<std::string_view, size_t> counts;
  const auto add = [&](const CaseResult& result) {
    cases += TestCase(result);
    ++counts[ElementOf(StandingOf(result))];
  };
  for (const CaseResult& result : run.results) add(result);
  size_t tests = run.results.size();
  // Viewers call a file with no failure and no error a success.
  if (!run.stopped.empty() || (run.Outcome() == Verdict::kError && counts["error"] == 0)) {
    CaseResult whole;
    whole.name = "the run";
    whole.summary = run.stopped.empty() ? "no case passed, so nothing is verified" : run.stopped;
    add(whole);
    ++tests;
  }
  const std::string totals =
      Text(R"(name="lastbit" tests="{}" failures="{}" errors="{}" skipped="{}")", tests,
           counts["failure"], counts["error"], counts["skipped"]);
  return Text(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites {0}>\n  <testsuite {0}>\n{1}"
      "  </testsuite>\n</testsuites>\n",
      totals, cases);
}

}  // namespace lastbit
