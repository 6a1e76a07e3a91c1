#include "cli/commands.h"
#include "cli/console.h"
#include "cli/outputs.h"
#include "support/files.h"
#include "support/interrupt.h"
#include "verify/api/coverage.h"
#include "verify/api/inputs.h"
#include "verify/api/kernel_session.h"
#include "verify/api/rerun.h"
#include "verify/api/verify_file.h"
#include "verify/ops/attention/cuda/driver.h"
#include "verify/report/findings_report.h"
#include "verify/report/html_report.h"
#include "verify/report/json_report.h"
#include "verify/report/junit_report.h"
#include "verify/report/live_report.h"
#include "verify/report/markdown_report.h"
#include "verify/report/markup.h"
#include "verify/report/standing.h"
#include "verify/report/text_report.h"
#include "verify/run/selection.h"

namespace lastbit {
namespace {

// Call before each case.
void StopIfAsked(const VerifyOptions& options, const RunRecord& run, size_t total) {
  ThrowIfInterrupted();
  if (!options.fail_fast || run.results.empty()) return;
  const CaseResult& last = run.results.back();
  if (!last.FailsTheRun() && last.verdict != Verdict::kError) return;
  Refuse("--fail-fast stopped it after {} of {} cases", run.results.size(), total);
}

// The findings need the whole run, and come before the first failure.
void PrintOrHold(const CaseResult& result, const std::string& text, ProgressBar& bar,
                 std::string& held) {
  bar.Clear();
  if (StandingOf(result) == Standing::kFail) bar.CountFailure(OneLine(result.name));
  if (held.empty() && StandingOf(result) != Standing::kFail) return Print(text);
  held += text;
}

void VerifyFiles(const VerifyOptions& options, const KnownFailures& known, RunRecord& run,
                 std::string& held) {
  if (options.cases.empty()) Refuse("a CASE or --kernel is required: see lastbit verify --help");
  FileSettings settings = {.profile = ChosenProfile(options.profile), .tier = options.tier};
  if (!options.json.empty()) settings.fingerprint = Effort::kSlight;
  const std::vector<std::string> paths = CasePaths(options.cases);
  std::vector<std::string> names;
  for (const std::string& path : paths) names.push_back(Stem(path));
  run.warnings = known.Unmatched(names, paths);
  const std::vector<size_t> chosen = Select(names, options.only, options.shard);
  if (options.list) {
    for (const size_t i : chosen) Print(OneLine(names[i]) + '\n');
    return;
  }
  FileFindings findings;
  ProgressBar bar(std::ssize(chosen));
  const std::string error = ErrorOf([&] {
    for (const size_t i : chosen) {
      StopIfAsked(options, run, chosen.size());
      settings.findings = known.Lists(names[i], paths[i]) ? nullptr : &findings;
      CaseResult result = VerifyFile(
          paths[i], settings, bar.For(std::ssize(run.results), options.threads, options.gpu));
      result.rerun = RerunFiles(options, {&paths[i], 1});
      known.Apply(result);
      PrintOrHold(result, CaseText(result), bar, held);
      run.results.push_back(std::move(result));
    }
  });
  run.findings = findings.Findings();
  if (!error.empty()) throw InputError(error);
}

void VerifyKernel(const VerifyOptions& options, const KnownFailures& known, RunRecord& run,
                  std::string& held) {
  KernelSession session(options, KernelSession::Saving::kFirstFew, known);
  run.warnings = session.Warnings();
  const std::vector<std::string> ids = session.Ids();
  if (options.list) {
    for (const std::string& id : ids) Print(OneLine(id) + '\n');
    return;
  }
  const bool of_files = !options.cases.empty();
  ProgressBar bar(std::ssize(ids));
  const std::string error = ErrorOf([&] {
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      StopIfAsked(options, run, ids.size());
      const int64_t failures = session.FailureCount();
      const CaseResult& result =
          run.results.emplace_back(session.Run(i, bar.For(i, options.threads, options.gpu)));
      if (!of_files && session.FailureCount() == failures) continue;
      PrintOrHold(result, of_files ? CaseText(result) : FailureText(result, failures + 1), bar,
                  held);
    }
  });
  bar.Clear();
  // A run that was stopped makes no further calls.
  run.findings = session.Findings();
  if (!error.empty()) throw InputError(error);
  run.findings = session.ConfirmedFindings();
  held += (of_files ? "" : DigestText(run.results)) + session.IdleParametersText();
}

// `held` receives the text that comes after the findings.
void Verify(const VerifyOptions& options, RunRecord& run, std::string& held) {
  const std::string& path = options.known_failures;
  const KnownFailures known =
      path.empty() ? KnownFailures() : KnownFailures(ReadTextFile(path), path);
  (options.live.kernel.empty() ? VerifyFiles : VerifyKernel)(options, known, run, held);
}

std::string SubjectOf(const VerifyOptions& options) {
  std::vector<std::string> words = options.cases;
  if (!options.live.kernel.empty()) words.insert(words.begin(), options.live.kernel);
  return Join(words, " ") + (options.shard.empty() ? "" : ", shard " + options.shard);
}

// Prints the end of the run, however far it got.
void VerifyAndSumUp(const VerifyOptions& options, RunRecord& run) {
  const std::vector<Requirement> required = ParseRequirements(options.require);
  std::string held;
  const std::string error = ErrorOf([&] { Verify(options, run, held); });
  run.coverage = CoverageOf(run.results, required);
  AddOriginOf(run.results, run.origin);
  if (run.origin.device.empty() && !options.live.kernel.empty() && run.coverage.judged > 0) {
    run.origin.device = "cpu";
  }
  if (error.empty() && run.results.empty() && !options.shard.empty()) {
    run.warnings.push_back(Text("Shard {} has no case: use fewer shards.", options.shard));
  }
  for (const std::string& warning : run.warnings) PrintError("warning: " + OneLine(warning));
  Print(FindingsText(run.findings) + held);
  if (error.empty() || !run.results.empty())
    Print(CoverageText(run.coverage) + RunText(run.results));
  if (!error.empty()) throw InputError(error);
  if (!run.coverage.shortfall.empty()) PrintError(run.coverage.shortfall);
}

}  // namespace

int RunVerify(VerifyOptions options, JudgeKind judge, const RunOrigin& origin) {
  RunRecord run;
  if (options.list) {
    std::string held;
    Verify(options, run, held);
    return 0;
  }
  run.origin = origin;
  if (options.cases.empty() && !options.live.kernel.empty()) run.origin.seed = options.live.seed;
  run.subject = SubjectOf(options);
  std::vector<std::string> inputs = options.cases;
  inputs.insert(inputs.end(),
                {options.profile, options.known_failures, KernelFile(options.live.kernel)});
  const auto work = [&] {
    const std::unique_ptr<Gpu> gpu = judge == JudgeKind::kCuda ? OpenGpu({}) : nullptr;
    options.gpu = gpu.get();
    VerifyAndSumUp(options, run);
  };
  const bool written = RunAndReport(work, run.stopped, inputs,
                                    {{options.json, [&] { return JsonReport(run); }},
                                     {options.junit, [&] { return JunitReport(run); }},
                                     {options.markdown, [&] { return MarkdownReport(run); }},
                                     {options.html, [&] { return HtmlReport(run); }}});
  return ExitStatus(written ? run.Outcome() : AfterError(run.Outcome()));
}

}  // namespace lastbit
