#include "verify/api/kernel_session.h"

#include <set>

#include "verify/api/inputs.h"
#include "verify/api/rerun.h"
#include "verify/engine/field_check.h"
#include "verify/ops/registry.h"
#include "verify/report/live_report.h"
#include "verify/run/confirmation.h"
#include "verify/run/demands.h"
#include "verify/run/emulated_kernel.h"
#include "verify/run/fingerprint.h"
#include "verify/run/selection.h"
#include "verify/run/variants.h"

namespace lastbit {
namespace {

// A kernel that only ever hangs would take hours to fail every trial.
constexpr int kHopelessTimeOuts = 5;

// Shrinking may take this long and a third of what the trials took, and so may the calls that
// confirm findings. A JIT may compile for a minute on a new shape.
constexpr std::chrono::seconds kLeastFollowUpTime(8);

std::vector<Case> CompletedCalls(const TrialRun& run) {
  std::vector<Case> calls;
  for (const CallOutcome& call : run.calls) {
    if (call.status == CallOutcome::Status::kRan) calls.push_back(call.completed);
  }
  return calls;
}

}  // namespace

KernelSession::KernelSession(VerifyOptions options, Saving saving, KnownFailures known,
                             const std::optional<Profile>& chosen_profile)
    : options_(std::move(options)), saving_(saving), known_(std::move(known)) {
  const std::vector<std::string> files = CasePaths(options_.cases);
  const LiveOptions& live = options_.live;
  KernelOptions flags = live.flags;
  flags.profile = chosen_profile ? chosen_profile : ChosenProfile(options_.profile);
  std::unique_ptr<Kernel> kernel = OpenEmulatedKernel(live.kernel, flags, options_.threads);
  if (kernel == nullptr) kernel = OpenKernel(live.kernel, flags);
  traits_ = std::make_unique<LiveTraits>(std::move(kernel), options_.tier, files.empty());
  kernel_ = &traits_->Callee();
  saver_ = std::make_unique<FailureSaver>(*kernel_, options_);
  for (const Abilities& variant : kernel_->Variants()) {
    const Profile& profile = profiles_.emplace_back(ProfileOfVariant(variant, flags));
    if (options_.tier == Tier::kExact && !profile.indexer) RequireRecipe(profile);
  }

  trials_ = files.empty() ? SuiteTrials() : FileTrials(files);
  const std::vector<std::string> ids = Ids();
  warnings_ = known_.Unmatched(ids, files);
  std::vector<SavedTrial> chosen;
  for (const size_t i : Select(ids, options_.only, options_.shard)) {
    chosen.push_back(std::move(trials_[i]));
  }
  trials_ = std::move(chosen);
}

std::vector<SavedTrial> KernelSession::SuiteTrials() const {
  const LiveOptions& live = options_.live;
  std::vector<SavedTrial> trials;
  const std::vector<Abilities>& variants = kernel_->Variants();
  std::set<std::string> ids;
  for (size_t i = 0; i < variants.size(); ++i) {
    for (Trial& trial :
         OpNamed(variants[i].op).Suite(variants[i], profiles_[i], live.suite, live.seed)) {
      if (!ids.insert(trial.id).second) trial.id += Text("+path{}", i);
      trial.variant = i;
      trials.push_back({std::move(trial), {}});
    }
  }
  std::ranges::stable_sort(trials, {}, [](const SavedTrial& saved) { return saved.trial.edition; });
  return trials;
}

std::vector<SavedTrial> KernelSession::FileTrials(std::span<const std::string> files) const {
  std::vector<SavedTrial> trials = TrialsOfFiles(files);
  for (SavedTrial& saved : trials) {
    if (profiles_.size() == 1) break;
    try {
      const Case first = saved.trial.make().front();
      saved.trial.variant = Route(first, kernel_->Variants(), profiles_, saved.trial.mode).variant;
    } catch (const std::runtime_error&) {
      continue;  // The reason comes again when the trial is run, and is its verdict.
    }
  }
  return trials;
}

std::vector<std::string> KernelSession::Ids() const {
  std::vector<std::string> ids;
  for (const SavedTrial& saved : trials_) ids.push_back(saved.trial.id);
  return ids;
}

std::string KernelSession::IdleParametersText() const {
  if (!has_run_) return "";
  const Abilities& variant = kernel_->Variants().front();
  std::vector<std::string> names;
  for (const std::string& name : kernel_->IdleParameters()) {
    names.push_back(Text("'{}'", name));
    const Field* meant = FieldMeant(OpNamed(variant.op).Fields(), name);
    if (meant != nullptr && meant->IsParameter() && !variant.Takes(meant->name)) {
      names.back() += Text(" (did you mean '{}'?)", meant->name);
    }
  }
  if (names.empty()) return "";
  return Text("No call exercised these parameters of the kernel: {}.\n",
              Printable(Join(names, ", ")));
}

std::vector<RunFinding> KernelSession::FindingsOf(std::span<const FailureGroup> groups) const {
  std::vector<RunFinding> findings;
  for (const FailureGroup& group : groups) findings.push_back(log_.FindingOf(group));
  std::ranges::move(traits_->Declared().Findings(profiles_[traits_variant_]),
                    std::back_inserter(findings));
  return findings;
}

std::vector<RunFinding> KernelSession::Findings() { return FindingsOf(log_.Groups()); }

// From the group's smallest trial, of those that can be adjusted if there are any.
void KernelSession::Confirm(FailureGroup& group, Clock::time_point deadline) {
  LoggedCall& smallest = **std::ranges::min_element(group.calls, {}, [&](const LoggedCall* call) {
    const bool is_explained = std::ranges::any_of(call->diagnosis.symptoms, &Symptom::Explains);
    return std::pair(!trials_[call->trial].trial.adjust || !call->is_first,
                     call->bytes / (is_explained ? 4 : 1));
  });
  const Trial& trial = trials_[smallest.trial].trial;
  if (!trials_[smallest.trial].files.empty() || time_outs_ > 0) return;
  const Profile profile = traits_->InForce(profiles_[trial.variant]);
  // Outside the contest's shapes a submission may fail for another reason, and rightly.
  const bool may_probe = trial.adjust && !kernel_->Variants().front().submission;
  if (may_probe && RecurrenceOf(group) <= Recurrence::kAlone)
    ConfirmCondition(*kernel_, trial, {profile, options_.tier, options_.Unwatched(), deadline},
                     log_, group);
  if (std::ranges::any_of(group.calls,
                          [](const LoggedCall* call) { return call->saved.has_value(); }))
    return;
  TrialRun run = RunTrial(*kernel_, trial, profile, options_.tier, options_.Unwatched());
  if (run.result.verdict != Verdict::kFail) return;
  const auto [smaller, recurrence] =
      saver_->Reduce(run, std::span(earlier_).first(std::min(smallest.trial, earlier_.size())),
                     profile, Clock::now() + kLeastFollowUpTime / 2);
  smallest.recurrence = recurrence;
  smallest.saved = saver_->Save(run, smaller, profile);
}

std::vector<RunFinding> KernelSession::ConfirmedFindings() {
  if (made_.valid()) made_.wait();
  std::vector<FailureGroup> groups = log_.Groups();
  const Clock::time_point deadline = Clock::now() + kLeastFollowUpTime + trial_time_ / 3;
  for (FailureGroup& group : groups) {
    try {
      Confirm(group, deadline);
    } catch (const InputError&) {
      continue;  // The finding stands as the run gave it.
    } catch (const std::bad_alloc&) {
      continue;
    }
  }
  return FindingsOf(groups);
}

// Makers may share what they have made, so only one runs at a time.
void KernelSession::StartMaking(size_t index) {
  if (index == making_ || index == trials_.size() || !trials_[index].trial.make) return;
  if (trials_[index].trial.needs_cuda_judge && options_.gpu == nullptr) return;  // It is skipped.
  const bool ahead = options_.threads > 1;
  if (ahead && made_.valid()) made_.wait();
  made_ = std::async(ahead ? std::launch::async : std::launch::deferred, trials_[index].trial.make);
  making_ = index;
}

Trial KernelSession::Take(size_t index) {
  Trial trial = trials_[index].trial;
  if (time_outs_ >= kHopelessTimeOuts && !has_run_) {
    return {trial.id, {}, "not tried: the kernel has done nothing but time out"};
  }
  if (is_usable_.contains(trial.variant) && !is_usable_[trial.variant]) {
    return {trial.id, {}, "not tried: the library cannot run here"};
  }
  if (trial.make) {
    StartMaking(index);
    trial.make = [calls = made_] { return calls.get(); };
  }
  StartMaking(index + 1);
  return trial;
}

LoggedCall* KernelSession::Log(const DeclaredRun& declared, size_t index) try {
  const TrialRun& run = declared.run;
  if (saving_ == Saving::kNothing || declared.is_explained) return nullptr;
  const CallOutcome& call = run.calls[run.culprit];
  LoggedCall& logged = log_.Add(call.completed, run.result, declared.profile);
  logged.trial = index;
  logged.is_first = run.culprit == 0;
  logged.ran = call.status == CallOutcome::Status::kRan;
  return &logged;
} catch (const InputError&) {
  return nullptr;  // A kernel may fail on a file that has no valid facts.
}

void KernelSession::FollowUp(DeclaredRun& declared, size_t index, const Execution& execution) {
  if (saving_ == Saving::kNothing) return;
  TrialRun& run = declared.run;
  const bool is_of_suite = trials_[index].files.empty();
  const bool shrinks = is_of_suite && IsShownInFull(failures_);
  FailureSaver::Reduced reduced;
  if (shrinks) {
    if (made_.valid()) made_.wait();  // The isolator runs the makers of earlier trials.
    const Clock::time_point start = Clock::now();
    reduced = saver_->Reduce(run, earlier_, declared.profile,
                             start + kLeastFollowUpTime + trial_time_ / 3 - shrinking_time_);
    shrinking_time_ += Clock::now() - start;
  }
  Diagnosis diagnosis;
  if (declared.wants_diagnosis)
    diagnosis = diagnostician_.Diagnose(run, declared.profile, execution);
  std::optional<SavedFailure> saved;
  if (shrinks || (is_of_suite && saving_ == Saving::kEvery && saver_->MakeRoomFor(run)))
    saved = saver_->Save(run, reduced.smaller, declared.profile);
  if (LoggedCall* logged = Log(declared, index)) {
    logged->diagnosis = std::move(diagnosis);
    logged->recurrence = reduced.recurrence;
    logged->saved = std::move(saved);
  }
}

void KernelSession::ExcuseUnusableLibrary(size_t variant, TrialRun& run) {
  if (run.calls.empty() || is_usable_.contains(variant)) return;
  const CallOutcome& first = run.calls.front();
  if (first.status == CallOutcome::Status::kRan) is_usable_[variant] = true;
  if (first.advice.empty()) return;
  if (made_.valid()) made_.wait();
  is_usable_[variant] = FinishesAnyCall(*kernel_, kernel_->Variants()[variant], profiles_[variant]);
  if (is_usable_[variant]) return;
  run.result.verdict = Verdict::kError;
  run.result.summary = Text("no call that was tried has run. {}", first.advice);
  run.result.notes = {Text("In this case, {}", first.message)};
}

std::string KernelSession::RerunOf(const SavedTrial& origin, const SavedTrial* with) const {
  const bool is_pair = with != nullptr && with != &origin;
  if (origin.files.empty()) {
    return RerunTrial(options_, origin.trial.id) + (is_pair ? " --only " + with->trial.id : "");
  }
  std::vector<std::string> files = is_pair ? with->files : std::vector<std::string>();
  files.insert(files.end(), origin.files.begin(), origin.files.end());
  return RerunFiles(options_, files);
}

CaseResult KernelSession::Run(size_t index, const Execution& execution) {
  const SavedTrial& origin = trials_.at(index);
  const Profile& stated = profiles_[origin.trial.variant];
  const size_t traits = traits_->Declared().Traits().size();
  const Clock::time_point start = Clock::now();
  DeclaredRun declared =
      known_.Lists(origin.trial.id, origin.files.empty() ? "" : origin.files.back())
          ? traits_->RunAsStated(Take(index), stated, execution)
          : traits_->Run(Take(index), stated, execution);
  trial_time_ += Clock::now() - start;
  if (traits_->Declared().Traits().size() > traits) traits_variant_ = origin.trial.variant;
  TrialRun& run = declared.run;
  const Profile& profile = declared.profile;
  ExcuseUnusableLibrary(origin.trial.variant, run);
  const std::optional<size_t> other = lse_watch_.Check(index, run);
  for (const CallOutcome& call : run.calls) {
    const bool declined = call.status == CallOutcome::Status::kSkipped;
    (declined ? RecordDeclinedCall : RecordCall)(call.completed, profile, run.result);
    time_outs_ += call.timed_out ? 1 : 0;
    has_run_ = has_run_ || call.status == CallOutcome::Status::kRan;
  }

  CaseResult& result = run.result;
  if (!origin.files.empty()) result.path = origin.files.back();
  known_.Apply(result);
  failures_ += result.FailsTheRun() || result.verdict == Verdict::kError ? 1 : 0;
  if (result.verdict == Verdict::kPass) {
    Log(declared, index);
  } else if (result.verdict == Verdict::kFail && !result.FailsAsKnown()) {
    if (!other) {
      FollowUp(declared, index, execution);
    } else if (LoggedCall* logged = Log(declared, index)) {
      logged->diagnosis.symptoms = {
          {"call lse", Insight::kKind, "The kernel gives an LSE in some calls and none in others"}};
    }
  }
  earlier_.push_back(origin.trial);

  if (result.rerun.empty()) result.rerun = RerunOf(origin, other ? &trials_[*other] : nullptr);
  if (result.verdict == Verdict::kFail) result.details.push_back({"rerun", result.rerun});
  if (!options_.json.empty()) {
    result.fingerprint =
        FingerprintOf(CompletedCalls(run), result, profile, Effort::kSlight, options_.threads);
  }
  return std::move(result);
}

}  // namespace lastbit
