#include "verify/command/verify_kernel.h"

#include <future>
#include <set>

#include "verify/command/console.h"
#include "verify/command/inputs.h"
#include "verify/command/rerun.h"
#include "verify/faults/diagnosis.h"
#include "verify/faults/emulated_kernel.h"
#include "verify/faults/shrink.h"
#include "verify/live/isolate.h"
#include "verify/live/paths.h"
#include "verify/live/saved_trial.h"
#include "verify/live/selection.h"
#include "verify/op.h"
#include "verify/report/live_report.h"
#include "verify/report/text_report.h"

namespace lastbit {
namespace {

// A kernel that only ever hangs would take hours to fail every trial.
constexpr int kHopelessTimeOuts = 5;

// A kernel, the profile of each of its paths, and the trials chosen for it.
struct Campaign {
  std::unique_ptr<Kernel> kernel;
  std::vector<Profile> profiles;
  std::vector<SavedTrial> trials;  // Those of the suite have no files.
};

std::vector<SavedTrial> SuiteTrials(const Campaign& campaign, const LiveOptions& live) {
  std::vector<SavedTrial> trials;
  const std::vector<Abilities>& paths = campaign.kernel->Paths();
  std::set<std::string> ids;
  for (size_t i = 0; i < paths.size(); ++i) {
    for (Trial& trial :
         OpNamed(paths[i].op).Suite(paths[i], campaign.profiles[i], live.suite, live.seed)) {
      if (!ids.insert(trial.id).second) trial.id += Text("+path{}", i);
      trial.path = i;
      trials.push_back({std::move(trial), {}});
    }
  }
  return trials;
}

std::vector<SavedTrial> FileTrials(const Campaign& campaign, std::span<const std::string> files) {
  std::vector<SavedTrial> trials = TrialsOfFiles(files);
  for (SavedTrial& saved : trials) {
    if (campaign.profiles.size() == 1) break;
    try {
      const Case first = saved.trial.make().front();
      saved.trial.path =
          Route(first, campaign.kernel->Paths(), campaign.profiles, saved.trial.mode).path;
    } catch (const std::runtime_error&) {
      continue;  // The reason comes again when the trial is run, and is its verdict.
    }
  }
  return trials;
}

Campaign Prepare(const VerifyOptions& options) {
  const std::vector<std::string> files = CasePaths(options.cases);
  const LiveOptions& live = options.live;
  KernelOptions flags = live.flags;
  flags.profile = ChosenProfile(options.profile);
  flags.echo = Relay;
  Campaign campaign;
  campaign.kernel = OpenEmulatedKernel(live.kernel, flags, options.threads);
  if (campaign.kernel == nullptr) campaign.kernel = OpenKernel(live.kernel, flags);
  for (const Abilities& path : campaign.kernel->Paths()) {
    const Profile& profile = campaign.profiles.emplace_back(ProfileOfPath(path, flags));
    if (options.tier == Tier::kExact && !profile.indexer) RequireRecipe(profile);
  }

  std::vector<SavedTrial> all =
      files.empty() ? SuiteTrials(campaign, live) : FileTrials(campaign, files);
  std::vector<std::string> ids;
  for (const SavedTrial& saved : all) ids.push_back(saved.trial.id);
  for (const size_t i : Select(ids, live.only, live.shard)) {
    campaign.trials.push_back(std::move(all[i]));
  }
  return campaign;
}

// Hands out the trials in order, and makes each one's calls while the one before is running.
class TrialQueue {
 public:
  TrialQueue(std::span<const SavedTrial> trials, int threads)
      : trials_(trials), launch_(threads > 1 ? std::launch::async : std::launch::deferred) {
    Start();
  }

  Trial Next() {
    Trial trial = trials_[next_++].trial;
    if (trial.make) {
      calls_.wait();  // Makers may share what they have made, so only one runs at a time.
      trial.make = [calls = calls_] { return calls.get(); };
    }
    Start();
    return trial;
  }

  // The trials before the one last handed out, whose makers may be run until the next is.
  std::vector<Trial> Earlier() const {
    if (calls_.valid()) calls_.wait();
    std::vector<Trial> earlier;
    for (const SavedTrial& saved : trials_.first(next_ - 1)) earlier.push_back(saved.trial);
    return earlier;
  }

 private:
  void Start() {
    if (next_ == trials_.size() || !trials_[next_].trial.make) return;
    calls_ = std::async(launch_, trials_[next_].trial.make);
  }

  std::span<const SavedTrial> trials_;
  std::launch launch_;
  size_t next_ = 0;
  std::shared_future<std::vector<Case>> calls_;
};

// Saves the smallest case that still fails, and returns its files.
std::vector<std::string> ShrinkAndSave(TrialRun& run, Kernel& kernel, const Profile& profile,
                                       const VerifyOptions& options) {
  const std::optional<TrialRun> shrunk = Shrink(kernel, run, profile, {options.threads});
  if (!shrunk || !Isolator(kernel, {options.threads}).Recurs(*shrunk, profile)) {
    return SaveTrial(run, options.live.failures);
  }
  const Case& smallest = shrunk->calls.front().completed;
  std::vector<std::string> sizes;
  for (const Detail& detail : OpNamed(smallest.OpName()).Describe(smallest, profile)) {
    if (sizes.size() < 2) sizes.push_back(Text("{}: {}", detail.label, detail.text));
  }
  run.result.details.push_back({"shrunk to", Join(sizes, "; ")});
  return SaveTrial(*shrunk, options.live.failures);
}

// Everything that is done about a failure, once it is known. `number` counts findings from 1.
void FollowUp(TrialRun& run, const SavedTrial& origin, int64_t number, const Campaign& campaign,
              const VerifyOptions& options) {
  std::vector<Detail>& details = run.result.details;
  std::vector<std::string> files = origin.files;
  if (files.empty() && IsShownInFull(number)) {
    try {
      files = ShrinkAndSave(run, *campaign.kernel, campaign.profiles[origin.trial.path], options);
    } catch (const InputError& error) {
      run.result.notes.push_back(Text("The case could not be saved: {}.", error.what()));
    }
  }
  details.push_back(
      {"rerun", files.empty() ? RerunTrial(options, origin.trial.id) : RerunFiles(options, files)});
  if (!files.empty()) run.result.path = files.back();
}

}  // namespace

std::vector<CaseResult> VerifyKernel(const VerifyOptions& options) {
  const Campaign campaign = Prepare(options);
  TrialQueue queue(campaign.trials, options.threads);
  ProgressBar bar(std::ssize(campaign.trials));
  std::vector<CaseResult> results;
  Isolator isolator(*campaign.kernel, {options.threads});
  Diagnostician diagnostician;
  int64_t findings = 0;
  int time_outs = 0;
  bool has_run = false;
  for (const SavedTrial& origin : campaign.trials) {
    const bool hopeless = time_outs >= kHopelessTimeOuts && !has_run;
    const Trial trial =
        hopeless ? Trial{origin.trial.id, {}, "not tried: the kernel has done nothing but time out"}
                 : queue.Next();
    const Profile& profile = campaign.profiles[origin.trial.path];
    const Execution execution = bar.For(std::ssize(results), options.threads);
    TrialRun run = RunAndKeepTrial(*campaign.kernel, trial, profile, options.tier, execution);
    for (const CallOutcome& call : run.calls) {
      time_outs += call.timed_out ? 1 : 0;
      has_run = has_run || call.status == CallOutcome::Status::kRan;
    }

    CaseResult& result = run.result;
    if (!origin.files.empty()) result.path = origin.files.back();
    const bool is_finding = result.verdict == Verdict::kFail || result.verdict == Verdict::kError;
    findings += is_finding ? 1 : 0;
    if (result.verdict == Verdict::kFail && origin.files.empty() && IsShownInFull(findings)) {
      isolator.Isolate(run, queue.Earlier(), profile);
    }
    diagnostician.Diagnose(run, profile, execution);
    if (result.verdict == Verdict::kFail) FollowUp(run, origin, findings, campaign, options);
    if (is_finding || !origin.files.empty()) {
      bar.Clear();
      Print(origin.files.empty() ? FindingText(result, findings) : CaseText(result));
    }
    results.push_back(std::move(result));
  }
  bar.Clear();
  if (options.cases.empty()) Print(DigestText(results) + diagnostician.Digest());
  return results;
}

void ListTrials(const VerifyOptions& options) {
  const Campaign campaign = Prepare(options);
  for (const SavedTrial& saved : campaign.trials) Print(Printable(saved.trial.id) + '\n');
}

}  // namespace lastbit
