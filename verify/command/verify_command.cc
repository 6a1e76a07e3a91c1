#include "emulator/case/case_file.h"
#include "verify/command/commands.h"
#include "verify/command/console.h"
#include "verify/command/inputs.h"
#include "verify/command/verify_kernel.h"
#include "verify/faults/diagnosis.h"
#include "verify/op.h"
#include "verify/report/json_report.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

CaseResult VerifyFile(const std::string& path, const std::optional<Profile>& chosen, Tier tier,
                      const Execution& execution) {
  try {
    const Case source = LoadCase(path);
    const Profile profile = ProfileFor(source, chosen);
    CaseResult result = VerifyCase(source, profile, tier, execution);
    DiagnoseCase(source, profile, execution, result);
    return result;
  } catch (const InputError& error) {
    CaseResult result;
    result.name = Stem(path);
    result.tier = tier;
    result.summary = error.what();
    return result;
  }
}

std::vector<CaseResult> VerifyFiles(const VerifyOptions& options) {
  if (options.cases.empty()) Refuse("a CASE or --kernel is required: see lastbit verify --help");
  const std::optional<Profile> chosen = ChosenProfile(options.profile);
  const std::vector<std::string> paths = CasePaths(options.cases);
  std::vector<CaseResult> results;
  ProgressBar bar(std::ssize(paths));
  for (const std::string& path : paths) {
    results.push_back(
        VerifyFile(path, chosen, options.tier, bar.For(std::ssize(results), options.threads)));
    results.back().path = path;
    bar.Clear();
    Print(CaseText(results.back()));
  }
  return results;
}

void WriteReports(const VerifyOptions& options, std::span<const CaseResult> results) {
  if (!options.json.empty()) WriteFile(options.json, JsonReport(results));
}

}  // namespace

int RunVerify(const VerifyOptions& options) {
  if (options.live.list) {
    ListTrials(options);
    return 0;
  }
  std::vector<CaseResult> results;
  try {
    results = options.live.kernel.empty() ? VerifyFiles(options) : VerifyKernel(options);
    Print(RunText(results));
  } catch (const InputError& error) {
    // The reports are still written, so that an earlier run's pass cannot stand in for this one.
    PrintError(error.what());
  }
  const Verdict verdict = RunVerdict(results);
  try {
    WriteReports(options, results);
  } catch (const InputError& error) {
    PrintError(error.what());
    return ExitStatus(verdict == Verdict::kFail ? verdict : Verdict::kError);
  }
  return ExitStatus(verdict);
}

}  // namespace lastbit
