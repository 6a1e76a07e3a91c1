#include "verify/run/confirmation.h"

#include <bit>
#include <utility>

#include "verify/engine/failure_model.h"
#include "verify/ops/registry.h"

namespace lastbit {
namespace {

constexpr int kMostProbes = 80;
constexpr int kMostVotingProbes = 6;  // They are alike, and must not outvote the run's cases.
constexpr int64_t kLargestMeasuredProbe = 8 << 20;  // Bytes.
constexpr int kMostCrashes = 12;                    // Each may start the kernel anew.
constexpr int kBisectionsOfNumber = 9;

class Confirmation {
 public:
  Confirmation(Kernel& kernel, const Trial& trial, const ConfirmationSettings& settings,
               FailureLog& log, FailureGroup& group)
      : kernel_(kernel),
        trial_(trial),
        settings_(settings),
        log_(log),
        group_(group),
        ran_(group.calls.front()->ran) {}

  void Run() {
    if (!Simplify()) return;
    while (!IsSpent()) {
      const Condition condition = log_.ConditionOf(group_, Proposing::kHopeful);
      const auto untested = std::ranges::find_if(condition, [&](const Criterion& criterion) {
        return !group_.trusts.contains(criterion.Identity());
      });
      if (untested == condition.end()) return;
      const std::optional<Trust> trust = Test(*untested);
      if (trust && !IsSpent()) group_.trusts[untested->Identity()] = *trust;
      // A probe that fails moves the criterion, unless it lacks the value that it was asked for.
      if (!trust && ++repeats_[untested->Identity()] == 4)
        group_.trusts[untested->Identity()] = Trust::kRefuted;
    }
  }

 private:
  using Relation = Criterion::Relation;
  enum class Outcome { kFails, kPasses, kUnknown };

  bool IsSpent() const {
    return probes_ >= kMostProbes || crashes_ >= kMostCrashes ||
           std::chrono::steady_clock::now() > settings_.deadline;
  }

  Outcome Probe(const Adjustments& more) {
    if (IsSpent()) return Outcome::kUnknown;
    Adjustments all = kept_;
    all.insert(all.end(), more.begin(), more.end());
    std::optional<Case> call;
    try {
      call = trial_.adjust(all);
    } catch (const InputError&) {
      return Outcome::kUnknown;  // No valid call has such a value.
    }
    if (!call) return Outcome::kUnknown;
    ++probes_;
    const Trial probe = {trial_.id, [&] { return std::vector{*call}; }, ""};
    last_ = RunTrial(kernel_, probe, settings_.profile, settings_.tier, settings_.execution);
    const Verdict verdict = last_.result.verdict;
    if (verdict != Verdict::kFail && verdict != Verdict::kPass) return Outcome::kUnknown;
    const CallOutcome& outcome = last_.calls.front();
    const bool ran = outcome.status == CallOutcome::Status::kRan;
    if (outcome.timed_out) crashes_ = kMostCrashes;
    if (!ran && !outcome.message.starts_with("the kernel raised")) ++crashes_;
    if (verdict == Verdict::kFail && ran != ran_)
      return Outcome::kUnknown;  // It fails in another way.
    std::vector<Symptom> symptoms;
    if (verdict == Verdict::kFail && (!ran || BytesOf(*call) <= kLargestMeasuredProbe))
      symptoms = SymptomsOf(last_, settings_.profile);
    if (ShowsAnotherBug(group_, symptoms)) return Outcome::kUnknown;
    LoggedCall& logged = log_.Add(outcome.completed, last_.result, settings_.profile);
    logged.observed.is_probe = true;
    logged.ran = ran;
    if (!logged.failed) return Outcome::kPasses;
    if (votes_++ < kMostVotingProbes) logged.diagnosis.symptoms = std::move(symptoms);
    group_.calls.push_back(&logged);
    return Outcome::kFails;
  }

  // Returns whether there is a failing call to start from.
  bool Simplify() {
    if (Probe({}) != Outcome::kFails) return false;
    base_ = group_.calls.back();
    const Case& failed = last_.calls.front().completed;
    for (const auto& [adjustments, is_kept] :
         OpNamed(failed.OpName())
             .Failures()
             .Simplifications(failed, last_.result, settings_.profile)) {
      if (Probe(adjustments) != Outcome::kFails || !is_kept) continue;
      kept_.insert(kept_.end(), adjustments.begin(), adjustments.end());
      base_ = group_.calls.back();
    }
    return true;
  }

  Outcome ProbeAt(const Criterion& criterion, double value) {
    return Probe({{log_.KnownProperties()[criterion.property].name, value}});
  }

  double BaseValue(const Criterion& criterion) const {
    const RowSet rows = base_->observed.failed & criterion.RowsOf(base_->observed);
    size_t row = 0;
    while (row + 1 < rows.size() && !rows[row]) ++row;
    return base_->observed.Value(criterion.property, rows.any() ? row : 0);
  }

  // Nothing if a call failed outside the criterion, which must then be learnt anew.
  std::optional<Trust> AllPass(const Criterion& criterion, std::initializer_list<double> values) {
    bool any = false;
    for (const double value : values) {
      const Outcome outcome =
          value < 0 || criterion.Holds(value) ? Outcome::kUnknown : ProbeAt(criterion, value);
      if (outcome == Outcome::kFails) return std::nullopt;
      any = any || outcome == Outcome::kPasses;
    }
    return any ? Trust::kConfirmed : Trust::kUntestable;
  }

  std::optional<Trust> Test(const Criterion& criterion) {
    const Property& property = log_.KnownProperties()[criterion.property];
    if (property.IsFlag())
      return AllPass(criterion, {criterion.relation == Relation::kFlagSet ? 0.0 : 1.0});
    const double own = BaseValue(criterion);
    // An adjustment gives its value to every request, and the failure may need them to differ.
    if (property.scope != Property::Scope::kCall && ProbeAt(criterion, own) != Outcome::kFails)
      return Trust::kUntestable;
    if (criterion.IsThreshold()) return TestThreshold(criterion);
    const auto step = static_cast<double>(criterion.modulus);
    if (criterion.relation == Relation::kRemainder) {
      if (ProbeAt(criterion, own + step) == Outcome::kPasses) return Trust::kRefuted;
      return AllPass(criterion, {own + 1, own - 1, own + step / 2});
    }
    if (criterion.relation == Relation::kNoMultiple) {
      const double above = std::ceil(own / step) * step;
      return AllPass(criterion, {above, above + step});
    }
    const auto above = static_cast<double>(std::bit_ceil(static_cast<uint64_t>(own)));
    return AllPass(criterion, {above, above / 2});
  }

  std::optional<Trust> TestThreshold(const Criterion& criterion) {
    if (criterion.passes.empty()) return Trust::kUntestable;
    const Outcome far = ProbeAt(criterion, criterion.usual_pass);
    if (far == Outcome::kFails) return std::nullopt;
    const bool is_count =
        log_.KnownProperties()[criterion.property].kind != Property::Kind::kNumber;
    double fails = criterion.value;
    double passes = far == Outcome::kPasses ? criterion.usual_pass : criterion.passes.back();
    bool has_passed = far == Outcome::kPasses;
    // The threshold mostly lies between the failures and the nearest pass of the run.
    std::optional<double> first = criterion.passes.front();
    for (int step = 0; is_count ? std::fabs(fails - passes) > 1 : step < kBisectionsOfNumber;
         ++step) {
      double middle = first && *first != passes ? *first : (fails + passes) / 2;
      first.reset();
      if (is_count) middle = std::floor(middle);
      const Outcome outcome = ProbeAt(criterion, middle);
      if (outcome == Outcome::kUnknown) break;
      (outcome == Outcome::kFails ? fails : passes) = middle;
      has_passed = has_passed || outcome == Outcome::kPasses;
    }
    if (has_passed && is_count && FailsUnsimplified(criterion, passes)) return std::nullopt;
    return has_passed ? Trust::kConfirmed : Trust::kUntestable;
  }

  // A simplified call may pass only because it is small, as when its keys fit into one page. If so,
  // the later calls are not simplified.
  bool FailsUnsimplified(const Criterion& criterion, double value) {
    Adjustments kept = std::exchange(kept_, {});
    if (!kept.empty() && ProbeAt(criterion, value) == Outcome::kFails) {
      base_ = group_.calls.back();
      return true;
    }
    kept_ = std::move(kept);
    return false;
  }

  Kernel& kernel_;
  const Trial& trial_;
  const ConfirmationSettings& settings_;
  FailureLog& log_;
  FailureGroup& group_;
  bool ran_;
  Adjustments kept_;
  const LoggedCall* base_ = nullptr;  // The trial with those.
  TrialRun last_;
  std::map<Trusts::key_type, int> repeats_;
  int probes_ = 0;
  int votes_ = 0;
  int crashes_ = 0;
};

}  // namespace

void ConfirmCondition(Kernel& kernel, const Trial& trial, const ConfirmationSettings& settings,
                      FailureLog& log, FailureGroup& group) {
  Confirmation(kernel, trial, settings, log, group).Run();
}

}  // namespace lastbit
