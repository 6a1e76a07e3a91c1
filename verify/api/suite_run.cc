#include "verify/api/suite_run.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "verify/ops/registry.h"
#include "verify/run/run_trial.h"

namespace lastbit {
namespace {

enum class TrialFate { kSkipped, kPassed, kDiffers, kWrong };

struct TrialRecord {
  std::string id;
  TrialFate fate = TrialFate::kSkipped;
  std::vector<Sample> samples;
  std::vector<Clause> conventions;
  std::string types;
  std::map<std::string, int64_t> sizes;  // By what they count.
};

int64_t StoredBytes(const Case& call) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : call.tensors)
    bytes += tensor.Size() * ElementSize(tensor.dtype);
  return bytes;
}

// A sample keeps its whole call in memory, so large calls give none.
std::vector<Sample> SamplesToKeep(const Case& call, const AttentionProblem& problem,
                                  const CaseResult& result) {
  constexpr int64_t kLargestMatching = 2 << 20;
  constexpr int64_t kLargestDiffering = 24 << 20;
  const bool differs = result.differing > 0;
  if (problem.fp8_out || StoredBytes(call) > (differs ? kLargestDiffering : kLargestMatching)) {
    return {};
  }
  std::vector<Sample> samples = SamplesOf(
      std::make_shared<Observation>(Observation{problem, ResolveOutputs(call, problem), {}}));
  std::erase_if(samples, [&](const Sample& sample) {
    const auto rows = std::span(sample.tile.rows).first(sample.tile.size);
    return differs &&
           std::ranges::none_of(rows, [&](int64_t row) { return result.row_ratios[row] > 0; });
  });
  if (samples.size() <= 2) return samples;
  const auto [shortest, longest] = std::ranges::minmax(samples, {}, &Sample::Work);
  return {shortest, longest};
}

// Whether a call that differs from its replay is outside what any right kernel returns.
bool IsWrong(const Case& call, Profile profile, std::vector<Clause>& conventions) {
  profile.contract.empty_rows_nan = true;  // That is the recipe's to say.
  const auto fails = [&](const Profile& judge) {
    return VerifyCase(call, judge, Tier::kBound, {1}).verdict == Verdict::kFail;
  };
  if (!fails(profile)) return false;
  for (const Clause& clause : {Clause{"reads_page_tail", "true"},
                               {"reads_unseen_keys", "true"},
                               {"infinite_sinks", "false"}}) {
    Profile declared = profile;
    declared.contract = WithClauses(profile.contract, {&clause, 1});
    if (Changes(profile.contract, declared.contract).empty() || fails(declared)) continue;
    conventions.push_back(clause);
    break;
  }
  return true;
}

TrialRecord RecordOf(const TrialRun& run, const Profile& profile) {
  TrialRecord record;
  record.id = run.result.name;
  const Verdict verdict = run.result.verdict;
  if (verdict == Verdict::kSkipped) return record;
  record.fate = verdict == Verdict::kPass ? TrialFate::kPassed : TrialFate::kWrong;
  if (verdict == Verdict::kError || run.calls.empty()) return record;

  const CallOutcome& call = run.calls[run.culprit];
  const AttentionProblem problem = ResolveAttention(call.completed, profile.contract.conventions);
  record.types = Text("{} queries with a {} cache", problem.query_format.name,
                      problem.keys.parts.front().format.name);
  record.sizes = {{"heads", problem.heads},
                  {"page sizes", problem.page_size},
                  {"widths", problem.qk_width},
                  {"queries a request", CallShapeOf(problem)[ShapeKey::kQueries]}};
  if (run.result.differing > 0 && !IsWrong(call.completed, profile, record.conventions)) {
    record.fate = TrialFate::kDiffers;
  }
  if (record.fate != TrialFate::kWrong) {
    record.samples = SamplesToKeep(call.completed, problem, run.result);
  }
  return record;
}

// "1-12, 64": runs of the sizes that were tried, with no failure among them.
std::string PassingRuns(const std::map<int64_t, bool>& failed_by_size) {
  std::vector<std::string> runs;
  for (auto at = failed_by_size.begin(); at != failed_by_size.end(); ++at) {
    if (at->second) continue;
    const int64_t first = at->first;
    while (std::next(at) != failed_by_size.end() && !std::next(at)->second) ++at;
    runs.push_back(at->first == first ? Text("{}", first) : Text("{}-{}", first, at->first));
  }
  return Join(runs, ", ");
}

std::vector<std::string> ShapesThatHold(const std::vector<TrialRecord>& records) {
  std::map<std::string, bool> failed_by_types;
  std::map<std::string, std::map<int64_t, bool>> failed_by_size;
  for (const TrialRecord& record : records) {
    if (record.types.empty()) continue;
    const bool failed = record.fate != TrialFate::kPassed;
    failed_by_types[record.types] |= failed;
    for (const auto& [what, size] : record.sizes) failed_by_size[what][size] |= failed;
  }
  std::vector<std::string> shapes;
  for (const auto& [types, failed] : failed_by_types) {
    if (!failed) shapes.push_back(types);
  }
  for (const auto& [what, sizes] : failed_by_size) {
    const std::string runs = PassingRuns(sizes);
    if (!runs.empty()) shapes.push_back(Text("{} {}", what, runs));
  }
  return shapes;
}

std::vector<Trial> QuickTrials(const Kernel& kernel, const std::string& op,
                               const Profile& profile) {
  std::vector<Trial> trials;
  std::set<std::string> ids;
  for (size_t i = 0; i < kernel.Variants().size(); ++i) {
    const Abilities& variant = kernel.Variants()[i];
    if (variant.op != op) continue;
    for (Trial& trial : OpNamed(op).Suite(variant, profile, SuiteSize::kQuick, 0)) {
      if (!ids.insert(trial.id).second) trial.id += Text("+path{}", i);
      trials.push_back(std::move(trial));
    }
  }
  return trials;
}

}  // namespace

SuiteRun RunQuickExactly(const std::function<std::unique_ptr<Kernel>()>& open,
                         const std::string& op, const Profile& profile, int threads) {
  constexpr int kMostKernels = 8;
  constexpr int kMostTimeOuts = 5;
  std::map<size_t, TrialRecord> finished;
  std::mutex mutex;
  std::atomic<size_t> next = 0;
  std::atomic<int> time_outs = 0;
  const int kernels = std::min(threads, kMostKernels);
  // Each has its own list of the trials, since their makers share what they have made.
  ParallelFor(kernels, kernels, [&](int64_t) {
    const std::unique_ptr<Kernel> kernel = open();
    const std::vector<Trial> trials = QuickTrials(*kernel, op, profile);
    for (size_t i = next++; i < trials.size(); i = next++) {
      const TrialRun run = RunTrial(*kernel, trials[i], profile, Tier::kExact, {1});
      time_outs += std::ranges::any_of(run.calls, &CallOutcome::timed_out) ? 1 : 0;
      if (time_outs >= kMostTimeOuts) Refuse("the kernel keeps timing out in the quick suite");
      TrialRecord record = RecordOf(run, profile);
      const std::scoped_lock lock(mutex);
      finished[i] = std::move(record);
    }
  });

  SuiteRun run;
  std::vector<TrialRecord> records;
  for (auto& [index, record] : finished) {
    run.tally.passed += record.fate == TrialFate::kPassed ? 1 : 0;
    if (record.fate == TrialFate::kPassed)
      run.widths.insert(static_cast<int>(record.sizes["widths"]));
    if (record.fate == TrialFate::kDiffers) run.tally.differing.push_back(record.id);
    if (record.fate == TrialFate::kWrong) run.tally.wrong.push_back(record.id);
    std::vector<Sample>& kept = record.fate == TrialFate::kPassed ? run.matching : run.differing;
    kept.insert(kept.end(), record.samples.begin(), record.samples.end());
    for (const Clause& clause : record.conventions) {
      if (std::ranges::count(run.conventions, clause) == 0) run.conventions.push_back(clause);
    }
    records.push_back(std::move(record));
  }
  run.tally.holds_for = ShapesThatHold(records);
  return run;
}

}  // namespace lastbit
