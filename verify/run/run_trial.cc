#include "verify/run/run_trial.h"

#include <limits>

#include "verify/engine/fault.h"
#include "verify/ops/registry.h"
#include "verify/run/variants.h"
#include "verify/run/worker/buffer.h"

namespace lastbit {
namespace {

void FailWithoutMeasure(CaseResult& result, std::string summary) {
  result.verdict = Verdict::kFail;
  result.summary = std::move(summary);
  result.worst_ratio = std::numeric_limits<double>::infinity();
}

CaseResult Judge(const CallOutcome& call, const Profile& profile, Tier tier,
                 const Execution& execution) {
  CaseResult result;
  if (call.status == CallOutcome::Status::kRan) {
    result = VerifyCase(call.completed, profile, tier, execution);
  } else if (call.status == CallOutcome::Status::kFailed) {
    FailWithoutMeasure(result, call.message);
    if (call.completed.String("q_strides") || call.completed.String("kv_strides")) {
      result.notes.emplace_back(
          "The inputs were strided. If the kernel is not meant to take such inputs, put "
          "'strides = false' under [supports] in its profile.");
    }
  } else {
    result.verdict = Verdict::kSkipped;
    result.summary = call.message;
  }
  result.notes.insert(result.notes.end(), call.notes.begin(), call.notes.end());
  for (const BreachReport& breach : call.breaches) {
    if (result.verdict == Verdict::kFail) {
      result.notes.push_back(breach.sentence);
    } else {
      FailWithoutMeasure(result, breach.sentence);
    }
  }
  return result;
}

// Which of a sequence's results stands for it.
bool Outranks(const CaseResult& result, const CaseResult& other) {
  constexpr std::array kRising = {Verdict::kSkipped, Verdict::kInconclusive, Verdict::kPass,
                                  Verdict::kError, Verdict::kFail};
  if (result.verdict == other.verdict) {
    return result.verdict == Verdict::kPass && result.worst_ratio > other.worst_ratio;
  }
  return std::find(kRising.begin(), kRising.end(), result.verdict) >
         std::find(kRising.begin(), kRising.end(), other.verdict);
}

// An output cut down to the tokens of the first request.
Tensor FirstRequest(Tensor output, const Case& call) {
  const Tensor* offsets = call.Find("qo_indptr");
  const int64_t tokens =
      offsets != nullptr && offsets->Size() > 1 ? ReadIntegers(*offsets, "qo_indptr")[1] : 1;
  output.shape[0] = std::min(output.shape[0], tokens);
  return output;
}

// The name of an output in which two calls differ although `agreement` says they must not.
std::optional<std::string> Disagreement(const Case& one, const Case& other, Agreement agreement) {
  for (const std::string& name : NamesWhere(OpNamed(one.OpName()).Fields(), &Field::IsOutput)) {
    const Tensor* mine = one.Find(name);
    const Tensor* theirs = other.Find(name);
    if (mine == nullptr || theirs == nullptr) continue;
    const bool same = agreement == Agreement::kBatchInvariant
                          ? SameBytes(FirstRequest(*mine, one), FirstRequest(*theirs, other))
                          : SameBytes(*mine, *theirs);
    if (!same) return name;
  }
  return std::nullopt;
}

std::string DisagreementText(Agreement agreement, size_t call, const std::string& output) {
  if (agreement == Agreement::kRepeatable) {
    return Text("not repeatable: calls 1 and {} are the same, but the bits of '{}' differ", call,
                output);
  }
  if (agreement == Agreement::kPageInvariant) {
    return Text(
        "not page-invariant: calls 1 and {} hold the same keys in other pages of the cache, but "
        "the bits of '{}' differ",
        call, output);
  }
  return Text(
      "not batch-invariant: calls 1 and {} share their first request, but the bits of its '{}' "
      "differ",
      call, output);
}

void ApplyAgreement(TrialRun& run, const Contract& contract) {
  // A request that is sent again gets other pages.
  const bool repeats = run.agreement != Agreement::kBatchInvariant;
  const auto ran = [](const CallOutcome& call) { return call.status == CallOutcome::Status::kRan; };
  for (size_t i = 1; i < run.calls.size() && ran(run.calls[0]); ++i) {
    if (!ran(run.calls[i])) continue;
    const std::optional<std::string> output =
        Disagreement(run.calls[0].completed, run.calls[i].completed, run.agreement);
    if (!output) continue;
    const std::string finding = DisagreementText(run.agreement, i + 1, *output);
    if (contract.batch_invariant || (repeats && contract.repeatable)) {
      run.result = {};
      FailWithoutMeasure(run.result, "the kernel is " + finding);
      run.culprit = i;
      run.disagreed = true;
    } else {
      run.result.notes.push_back(Text("The kernel is {}. Its profile allows that.", finding));
    }
    return;
  }
}

// For a failed trial that asks for something that the kernel may lack.
void Excuse(const Trial& trial, TrialRun& run) {
  if (run.culprit > 0) {
    run.result.notes.emplace_back(
        "The first call, of the same shapes, was right. Suspect a plan that is cached by shape.");
    return;
  }
  run.result = {};
  run.result.verdict = Verdict::kSkipped;
  run.result.summary = trial.excuse;
}

void NoteRepeatedAnswer(TrialRun& run) {
  const auto ran = [](const CallOutcome& call) { return call.status == CallOutcome::Status::kRan; };
  if (run.culprit == 0 || run.agreement != Agreement::kNone) return;
  const CallOutcome& failed = run.calls[run.culprit];
  const CallOutcome& before = run.calls[run.culprit - 1];
  if (!ran(failed) || !ran(before) ||
      Disagreement(before.completed, failed.completed, Agreement::kRepeatable)) {
    return;
  }
  std::vector<std::string> changed = ChangedTensors(before.completed, failed.completed);
  for (const auto& [key, value] : failed.completed.metadata) {
    if (before.completed.String(key) != value && !key.starts_with("sequence"))
      changed.push_back(key);
  }
  if (changed.empty()) return;
  run.result.notes.push_back(
      Text("Every bit is that of the call before, although {} changed. Suspect an answer that is "
           "remembered, or an input that is not read.",
           Join(changed, ", ")));
}

void CallAndJudge(Kernel& kernel, const Trial& trial, const Profile& profile, Tier tier,
                  const Execution& execution, TrialRun& run) {
  if (!trial.excuse.empty()) kernel.Restart();
  run.calls = kernel.Run(trial.make(), trial.mode);
  std::vector<std::string> skips;
  for (size_t i = 0; i < run.calls.size() && run.result.verdict != Verdict::kFail; ++i) {
    CaseResult result = Judge(run.calls[i], profile, tier, execution);
    if (result.verdict == Verdict::kSkipped) {
      skips.push_back(Text("Call {} was skipped: {}.", i + 1, result.summary));
    }
    if (i > 0 && !Outranks(result, run.result)) continue;
    run.result = std::move(result);
    run.culprit = i;
  }
  if (run.result.verdict == Verdict::kFail) NoteRepeatedAnswer(run);
  if (run.result.verdict == Verdict::kFail && !trial.excuse.empty()) Excuse(trial, run);
  const Verdict verdict = run.result.verdict;
  if (verdict == Verdict::kSkipped) return;
  run.result.notes.insert(run.result.notes.end(), skips.begin(), skips.end());
  if (verdict != Verdict::kFail && verdict != Verdict::kError) {
    if (run.agreement != Agreement::kNone) ApplyAgreement(run, profile.contract);
  } else if (run.calls.size() > 1) {
    run.result.summary.insert(0, Text("call {} of {}{}: ", run.culprit + 1, run.calls.size(),
                                      run.mode == CallMode::kInPlace ? ", in place" : ""));
  }
}

}  // namespace

TrialRun RunTrial(Kernel& kernel, const Trial& trial, const Profile& profile, Tier tier,
                  const Execution& execution) {
  TrialRun run;
  run.mode = trial.mode;
  run.agreement = trial.agreement;
  try {
    if (trial.make && trial.needs_cuda_judge && execution.gpu == nullptr) {
      run.result.verdict = Verdict::kSkipped;
      run.result.summary = "it is too large for the CPU judge: use --judge cuda";
    } else if (trial.make) {
      CallAndJudge(kernel, trial, profile, tier, execution, run);
    } else {
      run.result.verdict = Verdict::kSkipped;
      run.result.summary = trial.skipped_because;
    }
  } catch (const InputError& error) {
    run.result = {};
    run.result.summary = error.what();
  } catch (const std::bad_alloc&) {
    run.result = {};
    run.result.summary = "there is not enough memory to run this case";
  }
  run.result.name = trial.id;
  run.result.profile = profile.name;
  run.result.tier = tier;
  return run;
}

}  // namespace lastbit
