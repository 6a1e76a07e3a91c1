#include "verify/run/live_traits.h"

#include "verify/ops/registry.h"
#include "verify/run/trait_search.h"

namespace lastbit {
namespace {

// A kernel with a real bug may fail hundreds of trials.
constexpr int kMostVainMeasurements = 4;

JudgedCall CulpritOf(const TrialRun& run) {
  const bool ran =
      run.culprit < run.calls.size() && run.calls[run.culprit].status == CallOutcome::Status::kRan;
  return {run.result, ran ? std::optional(run.calls[run.culprit].completed) : std::nullopt};
}

// Of two results for one call. The first may fail other rows.
bool PassesWhereOtherFails(const CaseResult& result, const CaseResult& failed) {
  if (result.row_ratios.size() != failed.row_ratios.size()) return false;
  bool any = false;
  for (size_t row = 0; row < failed.row_ratios.size(); ++row) {
    if (failed.row_ratios[row] <= 1) continue;
    if (!(result.row_ratios[row] <= 1)) return false;
    any = true;
  }
  return any;
}

}  // namespace

class LiveTraits::Search final : public TraitSearch {
 public:
  Search(LiveTraits& owner, const Trial& trial, const TrialRun& run, const Profile& profile,
         const Execution& execution)
      : owner_(owner),
        trial_(trial),
        run_(run),
        profile_(profile),
        execution_(execution.Unwatched()) {}

  bool Measured() const { return measured_; }

 private:
  JudgedCall Rejudge(std::span<const KernelTrait> traits) override {
    return CulpritOf(owner_.Rejudge(run_, trial_, owner_.Assume(profile_, traits), execution_));
  }

  bool Accepts(const KernelTrait& trait, const Case& call, const Contract& contract) override {
    if (owner_.declared_.IsRetracted(trait.name)) return false;
    // To declare it again would only undo it.
    if (trait.IsOfLse() &&
        std::ranges::count(owner_.declared_.Traits(), trait.name, &KernelTrait::name) > 0) {
      return false;
    }
    if (trait.needs_probe && has_probes_) return false;
    if (trait.doubtful && owner_.unexplained_ > 0) return false;
    if (!trait.control) return true;
    const Case inputs = trait.control(call);
    Profile profile = profile_;
    profile.contract = contract;
    for (const Case& control : owner_.Completed({&inputs, 1})) {
      const CaseResult result = VerifyCase(control, profile, owner_.tier_, execution_);
      if (result.verdict != Verdict::kFail) break;
      const std::vector<KernelTrait> again =
          OpNamed(call.OpName()).Traits()->Conventions(control, result, contract);
      return std::ranges::count(again, trait.name, &KernelTrait::name) > 0;
    }
    return false;
  }

  std::vector<KernelTrait> Probed(const Case& call, const Contract& contract) override {
    const TraitModel& model = *OpNamed(call.OpName()).Traits();
    const std::vector<Case>& probes = owner_.ShortcutProbes(trial_.variant, model.KindOf(call));
    has_probes_ = !probes.empty();
    if (!has_probes_) return {};
    std::string keys;
    for (const Clause& clause : Changes(Contract(), contract)) keys += clause.Line();
    const auto [entry, is_new] = owner_.probed_.try_emplace({probes.data(), keys});
    if (is_new) entry->second = model.Shortcuts(probes, {}, contract);
    return entry->second;
  }

  bool WasProbed() const override { return has_probes_; }

  bool MayMeasure() override {
    return measured_ = owner_.measured_in_vain_ < kMostVainMeasurements;
  }

  LiveTraits& owner_;
  const Trial& trial_;
  const TrialRun& run_;
  const Profile& profile_;
  Execution execution_;
  bool has_probes_ = false;
  bool measured_ = false;
};

Profile LiveTraits::Assume(const Profile& profile, std::span<const KernelTrait> more) {
  std::vector<KernelTrait> traits = declared_.Traits();
  traits.insert(traits.end(), more.begin(), more.end());
  Profile assumed = WithTraits(profile, traits);
  kernel_.Assume(assumed.contract, ClausesOfTraits(traits));
  return assumed;
}

TrialRun LiveTraits::Rejudge(const TrialRun& run, Trial trial, const Profile& assumed,
                             const Execution& execution) {
  trial.make = [&] {
    std::vector<Case> calls;
    for (const CallOutcome& call : run.calls) calls.push_back(call.completed);
    return calls;
  };
  trial.excuse.clear();  // It would turn a failure into a skip.
  kernel_.Recall(run.calls);
  return RunTrial(kernel_, trial, assumed, tier_, execution.Unwatched());
}

std::vector<Case> LiveTraits::Completed(std::span<const Case> inputs) {
  std::vector<Case> completed;
  for (const Case& call : inputs) {
    CallOutcome outcome = std::move(kernel_.Run({&call, 1}, CallMode::kFresh).front());
    if (outcome.status == CallOutcome::Status::kRan)
      completed.push_back(std::move(outcome.completed));
    if (outcome.timed_out) break;
  }
  return completed;
}

const std::vector<Case>& LiveTraits::ShortcutProbes(size_t variant, const std::string& kind) {
  const auto [entry, is_new] = probes_.try_emplace({variant, kind});
  const Abilities& abilities = kernel_.Variants().at(variant);
  const TraitModel* model = OpNamed(abilities.op).Traits();
  if (is_new && may_probe_ && model != nullptr) {
    entry->second = Completed(model->ShortcutProbes(abilities, kind));
  }
  return entry->second;
}

DeclaredRun LiveTraits::RunAsStated(const Trial& trial, const Profile& profile,
                                    const Execution& execution) {
  kernel_.Assume(profile.contract, {});
  return {RunTrial(kernel_, trial, profile, tier_, execution), profile};
}

void LiveTraits::RetractIfContradicted(const Trial& trial, const Profile& profile,
                                       const Execution& execution, DeclaredRun& done) {
  for (const std::string name : {"lse_base", "lse_sink"}) {
    std::vector<KernelTrait> others = declared_.Traits();
    if (std::erase_if(others, [&](const KernelTrait& trait) { return trait.name == name; }) == 0) {
      continue;
    }
    const Profile without = WithTraits(profile, others);
    // The recorded calls state the trait by now.
    kernel_.Assume(without.contract, Changes(done.profile.contract, without.contract));
    TrialRun again = Rejudge(done.run, trial, without, execution);
    if (again.result.verdict == Verdict::kPass ||
        (again.culprit == done.run.culprit &&
         PassesWhereOtherFails(again.result, done.run.result))) {
      declared_.Retract(name, trial.id);
      done = {std::move(again), Assume(profile)};
      return;
    }
    Assume(profile);
  }
}

DeclaredRun LiveTraits::Run(const Trial& trial, const Profile& profile,
                            const Execution& execution) {
  DeclaredRun done{{}, Assume(profile)};
  TrialRun& run = done.run = RunTrial(kernel_, trial, done.profile, tier_, execution);
  if (run.result.verdict == Verdict::kFail) RetractIfContradicted(trial, profile, execution, done);
  std::string keys = KeysText(declared_.Traits());
  // What shows only in a later call of a sequence comes from state, and is no trait.
  if (run.result.verdict == Verdict::kFail && tier_ != Tier::kExact && run.culprit == 0) {
    Search search(*this, trial, run, profile, execution);
    const TraitExplanation found = search.Explain(CulpritOf(run), done.profile.contract);
    measured_in_vain_ += search.Measured() && found.traits.empty() ? 1 : 0;
    done.wants_diagnosis = found.WantsDiagnosis();
    done.is_explained = found.complete;
    if (found.complete) {
      run.result.notes.push_back(found.Note());
    } else {
      ++unexplained_;
    }
    if (!found.complete && !found.traits.empty()) {
      const Profile assumed = Assume(profile, found.traits);
      TrialRun rest = Rejudge(run, trial, assumed, execution);
      if (rest.result.verdict == Verdict::kFail) {
        done = {std::move(rest), assumed};
        keys += (keys.empty() ? "" : ", ") + KeysText(found.traits);
      } else {
        Assume(profile);
      }
    } else {
      Assume(profile);
    }
    declared_.Add(found.traits, trial.id);
  }
  if (!keys.empty() && run.result.verdict != Verdict::kSkipped) {
    run.result.notes.push_back(Text("It is judged as if its profile declared {}.", keys));
  }
  return done;
}

MeasuredArithmetic LiveTraits::Survey(const Profile& profile) {
  std::vector<Case> calls;
  const TraitModel* measurer = nullptr;
  for (size_t variant = 0; may_probe_ && variant < kernel_.Variants().size(); ++variant) {
    const Abilities& abilities = kernel_.Variants()[variant];
    const TraitModel* model = OpNamed(abilities.op).Traits();
    if (model == nullptr) continue;
    for (const std::string& kind : model->Kinds(abilities)) {
      const Contract contract = Assume(profile).contract;
      const std::vector<Case>& probes = ShortcutProbes(variant, kind);
      if (probes.empty()) continue;
      declared_.Add(model->Shortcuts(probes, {}, contract), "");
      calls.insert(calls.end(), probes.begin(), probes.end());
      std::ranges::move(Completed(model->PrecisionProbes(abilities, kind)),
                        std::back_inserter(calls));
      measurer = model;
    }
  }
  return measurer == nullptr ? MeasuredArithmetic()
                             : measurer->Measure(calls, Assume(profile).contract);
}

}  // namespace lastbit
