#include "verify/run/trait_search.h"

#include "verify/engine/failure_model.h"
#include "verify/ops/registry.h"
#include "verify/run/declarations.h"

namespace lastbit {
namespace {

// One trait can hide another, as a wrong base hides a missing sink.
constexpr int kMostTraitRounds = 6;

bool IsCleared(const JudgedCall& judged) {
  return judged.result.verdict != Verdict::kFail && judged.result.verdict != Verdict::kError;
}

// A convention holds in every row, so it makes none wrong that was right.
bool SpoilsRows(const CaseResult& before, const CaseResult& after) {
  constexpr float kClearlyWrong = 10;
  for (size_t row = 0; row < std::min(before.row_ratios.size(), after.row_ratios.size()); ++row) {
    if (before.row_ratios[row] <= 1 && after.row_ratios[row] > kClearlyWrong) return true;
  }
  return false;
}

// Whether a mistake that tells at least this much explains the call.
bool IsMeasured(const JudgedCall& failure, const Contract& contract, Insight insight) {
  Profile profile;
  profile.contract = contract;
  const FailureModel& model = OpNamed(failure.call->OpName()).Failures();
  return std::ranges::any_of(model.Measure(*failure.call, failure.result, profile),
                             [&](const Symptom& symptom) {
                               return symptom.insight <= insight && symptom.Family() != "underflow";
                             });
}

}  // namespace

std::string TraitExplanation::Note() const {
  return Text(
      "It {} that its profile does not declare: {}.",
      complete ? "fails only by a convention or shortcut" : "also shows a convention or shortcut",
      KeysText(traits));
}

std::vector<KernelTrait> TraitSearch::NextTraits(const JudgedCall& failure,
                                                 const Contract& contract) {
  if (!failure.call || failure.result.row_ratios.empty()) return {};
  const Case& call = *failure.call;
  const TraitModel* model = OpNamed(call.OpName()).Traits();
  if (model == nullptr) return {};
  const auto accepted = [&](std::vector<KernelTrait> traits) {
    std::erase_if(traits,
                  [&](const KernelTrait& trait) { return !Accepts(trait, call, contract); });
    return traits;
  };
  std::vector<KernelTrait> found = accepted(model->Conventions(call, failure.result, contract));
  if (found.empty() && !std::exchange(probed_, true)) found = Probed(call, contract);
  if (found.empty() && !std::exchange(measured_, true) && MayMeasure()) {
    found = accepted(model->Shortcuts({&call, 1}, failure.result.row_ratios, contract));
    // A fault can leave a pattern like a shortcut's. If the probes lack that pattern, or a mistake
    // explains the call, it stands only if it clears the case; if both, not at all.
    const bool has_cause = !found.empty() && IsMeasured(failure, contract, Insight::kCause);
    if (has_cause && WasProbed()) return {};
    for (KernelTrait& trait : found) trait.certain = trait.certain && !has_cause && !WasProbed();
  }
  // A fault spoils the probes too, and almost any loss can pass for underflow.
  if (std::ranges::any_of(found, &KernelTrait::needs_probe) &&
      IsMeasured(failure, contract, Insight::kKind)) {
    std::erase_if(found, [](const KernelTrait& trait) { return trait.needs_probe; });
  }
  return found;
}

// What is certain stays even where another trait's budget would cover it, since it is true.
void TraitSearch::Prune(std::vector<KernelTrait>& traits, size_t known) {
  for (size_t i = traits.size(); i-- > 0 && traits.size() > 1;) {
    if (traits[i].certain && i >= known) continue;
    std::vector<KernelTrait> others = traits;
    others.erase(others.begin() + static_cast<ptrdiff_t>(i));
    if (IsCleared(Rejudge(others))) traits = std::move(others);
  }
}

TraitExplanation TraitSearch::Explain(JudgedCall failure, const Contract& contract,
                                      std::vector<KernelTrait> known) {
  const size_t known_count = known.size();
  std::vector<KernelTrait> traits = std::move(known);
  try {
    if (!traits.empty()) failure = Rejudge(traits);
    for (int round = 0; round < kMostTraitRounds && !IsCleared(failure); ++round) {
      std::vector<KernelTrait> found =
          NextTraits(failure, WithClauses(contract, ClausesOfTraits(traits)));
      if (found.empty()) break;
      const auto rejudge_with_found = [&] {
        std::vector<KernelTrait> all = traits;
        all.insert(all.end(), found.begin(), found.end());
        return Rejudge(all);
      };
      JudgedCall next = rejudge_with_found();
      if (SpoilsRows(failure.result, next.result) &&
          std::erase_if(found, std::mem_fn(&KernelTrait::IsOfLse)) > 0) {
        if (found.empty()) break;
        next = rejudge_with_found();
      }
      failure = std::move(next);
      traits.insert(traits.end(), found.begin(), found.end());
    }
    if (IsCleared(failure)) {
      Prune(traits, known_count);
      return {std::move(traits), true};
    }
  } catch (const InputError&) {
    return {};  // The operands cannot take that form, so the failure stands as it is.
  }
  traits.erase(traits.begin(), traits.begin() + static_cast<ptrdiff_t>(known_count));
  std::erase_if(traits, [](const KernelTrait& trait) { return !trait.certain; });
  return {std::move(traits), false};
}

}  // namespace lastbit
