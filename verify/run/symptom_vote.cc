#include "verify/run/symptom_vote.h"

#include <array>
#include <map>

namespace lastbit {
namespace {

// The share of the most votes with which a symptom beats those that tell less, by its Insight. A
// circumstance that is not in nearly every call is chance, but a description needs short rows.
constexpr std::array kLeastShares = {0.85, 0.0, 0.8, 0.12, 0.0};

// An explanation is believed if it fits this share of the calls that have any, or that have numbers
// which could have had one.
constexpr double kLeastExplained = 0.25;

// In the order in which they first appear, each in its best wording.
std::vector<SymptomVote> Tallied(std::span<const std::vector<Symptom>* const> symptoms) {
  std::vector<std::string_view> keys;
  std::map<std::string_view, std::vector<std::pair<size_t, const Symptom*>>> by_key;
  for (size_t call = 0; call < symptoms.size(); ++call) {
    for (const Symptom& symptom : *symptoms[call]) {
      auto& entries = by_key[symptom.key];
      if (entries.empty()) keys.push_back(symptom.key);
      if (entries.empty() || entries.back().first != call) entries.emplace_back(call, &symptom);
    }
  }
  std::vector<SymptomVote> votes;
  for (const std::string_view key : keys) {
    SymptomVote& best = votes.emplace_back();
    for (const auto& entry : by_key[key]) {
      const Symptom& symptom = *entry.second;
      const size_t calls = std::ranges::count_if(
          by_key[key], [&](const auto& other) { return other.second->Matches(symptom); });
      if (std::pair(calls, symptom.evidence) > std::pair(best.calls, best.symptom.evidence))
        best = {symptom, calls};
    }
  }
  return votes;
}

std::optional<SymptomVote> BestOf(const std::vector<SymptomVote>& votes, bool explains) {
  size_t most = 0;
  for (const SymptomVote& vote : votes) {
    if (vote.symptom.Explains() == explains) most = std::max(most, vote.calls);
  }
  std::optional<SymptomVote> best;
  for (const SymptomVote& vote : votes) {
    const Insight insight = vote.symptom.insight;
    if (vote.symptom.Explains() != explains ||
        vote.calls < kLeastShares.at(static_cast<size_t>(insight)) * most)
      continue;
    if (!best || std::pair(insight, best->calls) < std::pair(best->symptom.insight, vote.calls))
      best = vote;
  }
  return best;
}

}  // namespace

std::optional<SymptomVote> Vote(std::span<const std::vector<Symptom>* const> symptoms) {
  const std::vector<SymptomVote> votes = Tallied(symptoms);
  const std::optional<SymptomVote> explanation = BestOf(votes, true);
  const std::optional<SymptomVote> description = BestOf(votes, false);
  if (!explanation || !description) return explanation ? explanation : description;
  const auto has_numbers = [](const std::vector<Symptom>* own) {
    return std::ranges::any_of(*own, [](const Symptom& symptom) {
      return symptom.Family() != "nan" && symptom.Family() != "zeros";
    });
  };
  const bool is_believed =
      explanation->calls >= kLeastExplained * std::ranges::count_if(symptoms, has_numbers) &&
      (explanation->calls > 1 || description->calls < 4);
  return is_believed ? explanation : description;
}

}  // namespace lastbit
