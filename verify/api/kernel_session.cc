#include "verify/api/kernel_session.h"

#include <set>

#include "verify/api/inputs.h"
#include "verify/api/rerun.h"
#include "verify/engine/field_check.h"
#include "verify/ops/registry.h"
#include "verify/report/live_report.h"
#include "verify/run/demands.h"
#include "verify/run/emulated_kernel.h"
#include "verify/run/fingerprint.h"
#include "verify/run/selection.h"
#include "verify/run/shrink.h"
#include "verify/run/variants.h"

namespace lastbit {
namespace {

// A kernel that only ever hangs would take hours to fail every trial.
constexpr int kHopelessTimeOuts = 5;

// A kernel that fails every trial must not fill the disk.
constexpr int64_t kMostUnshrunkBytes = 256 << 20;

int64_t BytesOf(const TrialRun& run) {
  int64_t bytes = 0;
  for (const CallOutcome& call : run.calls) {
    for (const auto& [name, tensor] : call.completed.tensors) {
      bytes += tensor.Size() * ElementSize(tensor.dtype);
    }
  }
  return bytes;
}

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
  isolator_ = std::make_unique<Isolator>(*kernel_, Execution{options_.threads, {}, options_.gpu});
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

std::vector<RunFinding> KernelSession::Findings() const {
  return traits_->Declared().Findings(profiles_[traits_variant_]);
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

// Saves the smallest case that still fails, and returns its files.
std::vector<std::string> KernelSession::ShrinkAndSave(TrialRun& run, const Profile& profile) {
  const std::optional<TrialRun> shrunk =
      Shrink(*kernel_, run, profile, {options_.threads, {}, options_.gpu});
  if (!shrunk || !isolator_->Recurs(*shrunk, profile)) {
    return SaveTrial(run, options_.live.failures);
  }
  const Case& smallest = shrunk->calls.front().completed;
  std::vector<std::string> sizes;
  for (const Detail& detail : OpNamed(smallest.OpName()).Describe(smallest, profile)) {
    if (sizes.size() < 2) sizes.push_back(Text("{}: {}", detail.label, detail.text));
  }
  run.result.details.push_back({"shrunk to", Join(sizes, "; ")});
  return SaveTrial(*shrunk, options_.live.failures);
}

void KernelSession::FollowUp(DeclaredRun& declared, const SavedTrial& origin,
                             const Execution& execution) {
  if (saving_ == Saving::kNothing) return;
  auto& [run, profile, wants_diagnosis] = declared;
  const bool shrinks = origin.files.empty() && IsShownInFull(findings_);
  if (shrinks) {
    if (made_.valid()) made_.wait();  // The isolator runs the makers of earlier trials.
    isolator_->Isolate(run, earlier_, profile);
  }
  if (wants_diagnosis) diagnostician_.Diagnose(run, profile, execution);
  if (!shrinks) {
    if (!origin.files.empty() || saving_ != Saving::kEvery) return;
    if (unshrunk_bytes_ + BytesOf(run) > kMostUnshrunkBytes) return;
    unshrunk_bytes_ += BytesOf(run);
  }
  try {
    const std::vector<std::string> files =
        shrinks ? ShrinkAndSave(run, profile) : SaveTrial(run, options_.live.failures);
    run.result.rerun = RerunFiles(options_, files);
    run.result.path = files.back();
  } catch (const InputError& error) {
    run.result.notes.push_back(Text("The case could not be saved: {}.", error.what()));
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
  DeclaredRun declared =
      known_.Lists(origin.trial.id, origin.files.empty() ? "" : origin.files.back())
          ? traits_->RunAsStated(Take(index), stated, execution)
          : traits_->Run(Take(index), stated, execution);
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
  findings_ += result.FailsTheRun() || result.verdict == Verdict::kError ? 1 : 0;
  if (result.verdict == Verdict::kFail && !result.FailsAsKnown() && !other)
    FollowUp(declared, origin, execution);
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
