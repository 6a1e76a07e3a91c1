#include "verify/run/isolate.h"

namespace lastbit {
namespace {

bool Failed(const TrialRun& run) { return run.result.verdict == Verdict::kFail; }

// Nothing for a trial that is skipped or invalid: it has had its verdict, and left no state.
std::vector<Case> CallsOf(const Trial& trial) {
  try {
    return trial.make ? trial.make() : std::vector<Case>();
  } catch (const InputError&) {
    return {};
  }
}

void RunUnjudged(Kernel& kernel, const Trial& trial) {
  try {
    kernel.Run(CallsOf(trial), trial.mode);
  } catch (const InputError&) {
    return;  // Likewise.
  }
}

}  // namespace

TrialRun Isolator::Repeat(const TrialRun& failed, std::vector<Case> before,
                          const Profile& profile) {
  Trial trial;
  trial.id = failed.result.name;
  trial.mode = failed.mode;
  if (before.empty()) trial.agreement = failed.agreement;
  for (size_t i = 0; i <= failed.culprit; ++i) before.push_back(failed.calls[i].completed);
  trial.make = [&] { return before; };
  return RunTrial(kernel_, trial, profile, failed.result.tier, execution_);
}

bool Isolator::Recurs(const TrialRun& failed, const Profile& profile) {
  if (failed.calls[failed.culprit].timed_out) return true;  // Not worth waiting for again.
  kernel_.Restart();
  return Failed(Repeat(failed, {}, profile));
}

bool Isolator::RecursAlone(const TrialRun& failed, const Profile& profile) {
  return Recurs({failed.result, {failed.calls[failed.culprit]}}, profile);
}

const Trial* Isolator::FindCause(const TrialRun& failed, std::span<const Trial> earlier,
                                 const Profile& profile) {
  const Clock::time_point deadline = Clock::now() + search_time_left_;
  while (earlier.size() > 1 && Clock::now() < deadline) {
    const std::span<const Trial> half = earlier.first(earlier.size() / 2);
    kernel_.Restart();
    for (const Trial& trial : half) {
      if (Clock::now() < deadline) RunUnjudged(kernel_, trial);
    }
    earlier = Failed(Repeat(failed, {}, profile)) ? half : earlier.subspan(half.size());
  }
  search_time_left_ = deadline - Clock::now();
  return earlier.size() == 1 ? earlier.data() : nullptr;
}

bool Isolator::Isolate(TrialRun& failed, std::span<const Trial> earlier, const Profile& profile) {
  if (Recurs(failed, profile)) return true;
  const Trial* cause = FindCause(failed, earlier, profile);
  if (cause != nullptr) {
    kernel_.Restart();
    TrialRun joined = Repeat(failed, CallsOf(*cause), profile);
    if (Failed(joined)) {
      failed = std::move(joined);
      failed.result.notes.push_back(
          Text("The case passes by itself, and fails after '{}', whose calls now come first: the "
               "kernel keeps state from one call to the next.",
               cause->id));
      return true;
    }
  }
  failed.result.notes.emplace_back(
      "The failure did not come again in a fresh process, so the rerun command may pass. Suspect a "
      "race, uninitialised memory, or state that builds up over many calls.");
  return false;
}

}  // namespace lastbit
