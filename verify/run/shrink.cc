#include "verify/run/shrink.h"

#include "verify/engine/fault.h"
#include "verify/ops/registry.h"
#include "verify/run/diagnosis.h"

namespace lastbit {
namespace {

constexpr int kMostCalls = 48;
constexpr int kCallsPerCrash = 12;  // What it costs to start a kernel again.

class Shrinking {
 public:
  Shrinking(Kernel& kernel, const TrialRun& failed, const Profile& profile,
            const Execution& execution, std::chrono::steady_clock::time_point deadline)
      : kernel_(kernel),
        failed_(failed),
        profile_(profile),
        execution_(execution),
        deadline_(deadline),
        symptoms_(SymptomsOf(failed, profile)) {}

  // Goes round the shrinkers of the smallest case so far, until a whole round brings nothing.
  void Run(const FaultModel& model) {
    if (failed_.culprit > 0 && !Attempt(Culprit(failed_).completed)) return;
    size_t next = 0;
    for (bool smaller = true; smaller;) {
      const TrialRun& best = best_ ? *best_ : failed_;
      const Case current = Culprit(best).completed;
      const std::vector<Shrinker> shrinkers = model.Shrinkers(current, best.result, profile_);
      smaller = false;
      if (next >= shrinkers.size()) next = 0;
      for (size_t tried = 0; tried < shrinkers.size() && !smaller && !IsSpent(); ++tried) {
        const std::optional<Case> candidate = shrinkers[next]();
        smaller = candidate && Attempt(*candidate);
        if (!smaller) next = (next + 1) % shrinkers.size();
      }
    }
  }

  std::optional<TrialRun> TakeBest() { return std::move(best_); }

 private:
  static const CallOutcome& Culprit(const TrialRun& run) { return run.calls[run.culprit]; }

  bool IsSpent() const {
    return calls_ >= kMostCalls || std::chrono::steady_clock::now() > deadline_;
  }

  // A smaller call may meet another bug, or be too small to show what this one does.
  bool IsSameFailure(const TrialRun& run) const {
    const std::vector<Symptom> now = SymptomsOf(run, profile_);
    const Symptom& best = *std::ranges::min_element(symptoms_, {}, &Symptom::insight);
    if (best.Explains()) return std::ranges::count(now, best.Family(), &Symptom::Family) > 0;
    return std::ranges::any_of(now, [&](const Symptom& one) {
      const bool is_understood = one.Explains() && one.Family() != "lse" &&
                                 std::ranges::count(symptoms_, "wrong", &Symptom::Family) > 0;
      return is_understood || std::ranges::count(symptoms_, one.Family(), &Symptom::Family) > 0;
    });
  }

  bool Attempt(const Case& candidate) {
    const Trial trial{failed_.result.name + ".min", [&] { return std::vector{candidate}; }, ""};
    TrialRun run = RunTrial(kernel_, trial, profile_, failed_.result.tier, execution_);
    ++calls_;
    if (run.result.verdict != Verdict::kFail) return false;
    const CallOutcome& now = Culprit(run);
    const CallOutcome& before = Culprit(failed_);
    if (now.status == CallOutcome::Status::kFailed)
      calls_ += now.timed_out ? kMostCalls : kCallsPerCrash;
    if (now.status != before.status || now.timed_out ||
        now.breaches.empty() != before.breaches.empty() || !IsSameFailure(run)) {
      return false;
    }
    best_ = std::move(run);
    return true;
  }

  Kernel& kernel_;
  const TrialRun& failed_;
  const Profile& profile_;
  const Execution& execution_;
  std::chrono::steady_clock::time_point deadline_;
  std::vector<Symptom> symptoms_;  // Of `failed_`.
  std::optional<TrialRun> best_;
  int calls_ = 0;
};

}  // namespace

std::optional<TrialRun> Shrink(Kernel& kernel, const TrialRun& failed, const Profile& profile,
                               const Execution& execution,
                               std::chrono::steady_clock::time_point deadline) {
  const CallOutcome& culprit = failed.calls[failed.culprit];
  if (failed.disagreed || culprit.timed_out) return std::nullopt;
  // Outside the contest's shapes a submission may fail for another reason, and rightly.
  if (kernel.Variants().front().submission) return std::nullopt;
  const Execution unwatched = execution.Unwatched();
  Shrinking shrinking(kernel, failed, profile, unwatched, deadline);
  try {
    if (const FaultModel* model = OpNamed(culprit.completed.OpName()).Faults())
      shrinking.Run(*model);
  } catch (const InputError&) {
    return shrinking.TakeBest();  // What cannot be cut up stays as it is.
  }
  return shrinking.TakeBest();
}

}  // namespace lastbit
