#include "verify/run/condition.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <set>

#include "support/text.h"

namespace lastbit {
namespace {

using Relation = Criterion::Relation;

// These choose what to say. No verdict depends on them.
constexpr size_t kMostCriteria = 3;
// Some rows hide any mistake. Passes that weigh less than this share of the failures need no
// reason,
constexpr double kUnexplainedPasses = 0.15;
constexpr double kLeastExcluded = 0.3;  // and a criterion must give one for this share of them.
constexpr double kChance = 2e-3;        // A search tries a few hundred criteria.
constexpr double kForModulus = 0.97;    // A threshold is the simpler reason.
constexpr double kForRow = 0.95;        // New calls cannot test it.
constexpr double kForPlaceInList = 4e-4;
constexpr int64_t kLargestModulus = 1024;

// Each call counts alike, whatever its size. So do its rows within it.
class Learner {
 public:
  Learner(const Properties& properties, const ConditionEvidence& evidence, const Trusts& trusts,
          Proposing proposing)
      : properties_(properties),
        failing_(evidence.failing),
        all_(evidence.all),
        trusts_(trusts),
        proposing_(proposing) {
    for (const ObservedCall* call : failing_) {
      by_call_ = by_call_ || call->failed_whole;
      failing_weight_ += Share(*call, call->failed);
      failing_cases_ += call->is_probe ? 0 : 1;
    }
  }

  Condition Learn() {
    Condition condition;
    while (condition.size() < kMostCriteria) {
      const std::optional<Criterion> next = BestAfter(condition);
      if (!next) break;
      condition.push_back(*next);
    }
    // A later criterion can leave an earlier one with nothing to do.
    for (size_t i = condition.size(); i-- > 0;) {
      if (IsOption(condition[i])) continue;
      Condition others = condition;
      others.erase(others.begin() + static_cast<ptrdiff_t>(i));
      const std::vector<RowSet> passing = PassingRows(others);
      if (Weight(passing, &condition[i]) > (1 - kLeastExcluded / 2) * Weight(passing) ||
          Weight(passing) == 0) {
        condition = std::move(others);
      } else if (condition[i].IsThreshold()) {
        NotePasses(passing, condition[i]);
      }
    }
    return condition;
  }

 private:
  double Share(const ObservedCall& call, const RowSet& rows) const {
    if (by_call_) return rows.any() ? 1 : 0;
    return static_cast<double>(rows.count()) /
           static_cast<double>(std::max<size_t>(call.rows.count(), 1));
  }

  bool IsOption(const Criterion& criterion) const {
    return properties_[criterion.property].kind == Property::Kind::kOption &&
           criterion.relation == Relation::kFlagSet;
  }

  static RowSet Within(const ObservedCall& call, RowSet rows, const Condition& condition) {
    for (const Criterion& criterion : condition) rows &= criterion.RowsOf(call);
    return rows;
  }

  std::vector<RowSet> PassingRows(const Condition& condition) const {
    std::vector<RowSet> rows;
    for (const ObservedCall* call : all_)
      rows.push_back(Within(*call, call->rows & ~call->failed, condition));
    return rows;
  }

  double Weight(const std::vector<RowSet>& rows, const Criterion* also = nullptr,
                bool of_failed_calls = false) const {
    double weight = 0;
    for (size_t i = 0; i < all_.size(); ++i) {
      if (rows[i].none() || (of_failed_calls && all_[i]->failed.none())) continue;
      weight += Share(*all_[i], also != nullptr ? rows[i] & also->RowsOf(*all_[i]) : rows[i]);
    }
    return weight;
  }

  // The narrowest criteria of each relation that could cover the failures.
  std::vector<Criterion> Candidates(size_t property, const Condition& condition) const {
    if (properties_[property].IsFlag())
      return {{property, Relation::kFlagSet}, {property, Relation::kFlagClear}};
    double least = INFINITY;
    double most = -INFINITY;
    std::set<double> distinct;
    for (const ObservedCall* call : failing_) {
      const RowSet rows = Within(*call, call->failed, condition);
      double low = INFINITY;
      double high = -INFINITY;
      for (size_t row = 0; row < rows.size(); ++row) {
        if (!rows[row]) continue;
        low = std::fmin(low, call->Value(property, row));
        high = std::fmax(high, call->Value(property, row));
      }
      least = std::min(least, call->failed_whole ? high : low);
      most = std::max(most, call->failed_whole ? low : high);
      distinct.insert({low, high});
    }
    if (!std::isfinite(least) || !std::isfinite(most)) return {};
    std::vector<Criterion> candidates = {{property, Relation::kAtLeast, least},
                                         {property, Relation::kAtMost, most}};
    if (properties_[property].kind == Property::Kind::kNumber) return candidates;
    // Or new calls can vary it.
    const bool is_varied =
        distinct.size() > 1 || properties_[property].scope == Property::Scope::kCall;
    for (int64_t modulus = 2; modulus <= kLargestModulus && modulus < 2 * most; modulus *= 2) {
      const double rest = std::fmod(most, modulus);
      // Any one number has some remainder, so only a notable one counts.
      const bool is_notable =
          distinct.size() > 2 || (modulus >= 16 && (rest <= 1 || rest == modulus - 1));
      if (is_notable && modulus <= most)
        candidates.push_back({property, Relation::kRemainder, rest, modulus});
      if (is_varied) candidates.push_back({property, Relation::kNoMultiple, 0, modulus});
    }
    if (is_varied) candidates.push_back({property, Relation::kNoPowerOfTwo});
    return candidates;
  }

  bool Covers(const Criterion& criterion, const Condition& condition) const {
    return std::ranges::all_of(failing_, [&](const ObservedCall* call) {
      const RowSet rows = Within(*call, call->failed, condition);
      const RowSet kept = rows & criterion.RowsOf(*call);
      return call->failed_whole ? kept.any() : kept == rows;
    });
  }

  // Whether the failures would hardly all meet it by chance, given the passes that do.
  bool IsSure(const Criterion& criterion, const std::vector<RowSet>& passing) const {
    const Property::Scope scope = properties_[criterion.property].scope;
    const double kept = Weight(passing, &criterion);
    const double whole = Weight(passing);
    if (scope == Property::Scope::kRow && !by_call_) {
      // If it does not tell the rows of a call apart, it only stands for something about the call.
      const double beside = Weight(passing, nullptr, true);
      const double kept_beside = Weight(passing, &criterion, true);
      if (2 * kept_beside > beside) return false;
      if (beside > 0 && kept_beside == 0 && 10 * kept < whole) return true;
    }
    // With no call that passed, it only describes the rows. Any few of those have the lowest
    // scores.
    const bool is_usual_number = properties_[criterion.property].kind == Property::Kind::kNumber &&
                                 std::fabs(criterion.value) < 20;
    if (scope != Property::Scope::kCall && kept == 0 && failing_.size() == all_.size())
      return !is_usual_number;
    // That of dealing the failures out among all these calls, and finding every one within it.
    std::vector<RowSet> of_cases = passing;
    for (size_t i = 0; i < all_.size(); ++i) {
      if (all_[i]->is_probe) of_cases[i].reset();
    }
    const double inside = Weight(of_cases, &criterion);
    const double everywhere = Weight(of_cases);
    double chance = 1;
    for (int i = 1; i <= failing_cases_; ++i) chance *= (inside + i) / (everywhere + i);
    return chance < kChance;
  }

  bool IsAllowed(const Criterion& criterion, const std::vector<RowSet>& passing) const {
    if (const auto trust = trusts_.find(criterion.Identity()); trust != trusts_.end()) {
      if (trust->second != Trust::kUntestable) return trust->second == Trust::kConfirmed;
      // The suite's sizes are far from random, so they share remainders by design.
      if (criterion.relation == Relation::kRemainder) return false;
    } else if (proposing_ == Proposing::kHopeful) {
      return true;
    }
    return IsSure(criterion, passing);
  }

  // Long rows and flat scores hide any small error. After a first reason, they are no second one.
  bool OnlyLimitsSight(const Criterion& criterion, const Condition& condition) const {
    const Property& property = properties_[criterion.property];
    const bool is_length = property.kind == Property::Kind::kLength;
    if (is_length && criterion.relation == Relation::kAtLeast && criterion.value <= 2) return true;
    if (std::ranges::all_of(condition, [&](const Criterion& known) { return IsOption(known); }))
      return false;
    return property.kind == Property::Kind::kNumber ||
           (is_length && criterion.relation == Relation::kAtMost);
  }

  std::optional<Criterion> BestAfter(const Condition& condition) const {
    const std::vector<RowSet> passing = PassingRows(condition);
    const double whole = Weight(passing);
    if (whole == 0 || whole < kUnexplainedPasses * failing_weight_) return std::nullopt;
    std::optional<Criterion> best;
    double most = kLeastExcluded;
    for (size_t property = 0; property < properties_.Size(); ++property) {
      double of_moduli = 0;  // The most that one excludes.
      for (const Criterion& criterion : Candidates(property, condition)) {
        if (proposing_ == Proposing::kOptions && !IsOption(criterion)) continue;
        if (!Covers(criterion, condition) || OnlyLimitsSight(criterion, condition)) continue;
        const double share = 1 - Weight(passing, &criterion) / whole;
        // An option says which code to read, so it comes before any narrower criterion. So does a
        // size that is no power of two, which unlike a threshold was not fitted to the failures.
        if (criterion.relation == Relation::kNoMultiple) of_moduli = std::max(of_moduli, share);
        const bool leads = IsOption(criterion) ||
                           (criterion.relation == Relation::kNoPowerOfTwo && share >= of_moduli);
        const double excluded =
            (share + (leads && share > 0.6 ? 1 : 0)) *
            (criterion.relation > Relation::kAtMost ? kForModulus : 1) *
            (properties_[property].scope == Property::Scope::kRow ? kForRow : 1) *
            (1 - kForPlaceInList * static_cast<double>(property));
        if (excluded <= most || !IsAllowed(criterion, passing)) continue;
        best = criterion;
        most = excluded;
      }
    }
    return best;
  }

  void NotePasses(const std::vector<RowSet>& passing, Criterion& threshold) const {
    std::map<double, double> weights;
    double total = 0;
    for (size_t i = 0; i < all_.size(); ++i) {
      for (size_t row = 0; row < passing[i].size(); ++row) {
        const double value = passing[i][row] ? all_[i]->Value(threshold.property, row) : NAN;
        if (std::isnan(value) || threshold.Holds(value)) continue;
        const double weight = 1 / static_cast<double>(all_[i]->rows.count());
        weights[value] += weight;
        total += weight;
      }
    }
    double below = 0;
    for (const auto& [value, weight] : weights) {
      threshold.passes.push_back(value);
      if (2 * below <= total) threshold.usual_pass = value;
      below += weight;
    }
    if (threshold.relation == Relation::kAtLeast) std::ranges::reverse(threshold.passes);
  }

  const Properties& properties_;
  const std::vector<const ObservedCall*>& failing_;
  const std::vector<const ObservedCall*>& all_;
  const Trusts& trusts_;
  Proposing proposing_;
  bool by_call_ = false;
  double failing_weight_ = 0;
  int failing_cases_ = 0;  // Probes are too alike to count as chances.
};

std::string ThresholdText(const Property& property, const Criterion& criterion) {
  const bool is_lower = criterion.relation == Relation::kAtLeast;
  if (property.kind == Property::Kind::kNumber)
    return Text("about {:.3g} or {}", criterion.value, is_lower ? "more" : "less");
  if (criterion.passes.empty())
    return Text("{} or {}", criterion.value, is_lower ? "more" : "less");
  std::string side = Text("{} {}", is_lower ? "above" : "below", criterion.passes.front());
  if (std::fabs(criterion.passes.front() - criterion.value) > 1)
    return Text("{} (the {} that failed is {})", side, is_lower ? "smallest" : "largest",
                criterion.value);
  if (!is_lower && criterion.value <= 1) return criterion.value == 1 ? "at most 1" : "0";
  return side;
}

std::string CriterionText(const Property& property, const Criterion& criterion) {
  switch (criterion.relation) {
    case Relation::kFlagSet:
      return property.text;
    case Relation::kFlagClear:
      return property.opposite;
    case Relation::kRemainder:
      return Text("{} is {}a multiple of {}", property.text,
                  criterion.value > 0 ? Text("{} more than ", criterion.value) : "",
                  criterion.modulus);
    case Relation::kNoMultiple:
      return Text("{} is not a multiple of {}", property.text, criterion.modulus);
    case Relation::kNoPowerOfTwo:
      return property.text + " is not a power of two";
    default:
      return Text("{} is {}", property.text, ThresholdText(property, criterion));
  }
}

}  // namespace

double ObservedCall::Value(size_t property, size_t row) const {
  if (property >= values.size() || values[property].empty()) return NAN;
  return values[property][values[property].size() > 1 ? row : 0];
}

ObservedCall Properties::Observe(CallFacts facts, bool failed) {
  ObservedCall call;
  for (size_t row = 0; row < facts.rows.size(); ++row) call.rows.set(row);
  call.failed_whole = failed && facts.failed.none();
  if (failed) call.failed = call.failed_whole ? call.rows : facts.failed;
  for (auto& [property, values] : facts.facts) {
    const auto [entry, is_new] = indices_.try_emplace(property.name, properties_.size());
    if (is_new) properties_.push_back(std::move(property));
    call.values.resize(properties_.size());
    const bool varies = std::ranges::adjacent_find(values, std::not_equal_to()) != values.end();
    call.values[entry->second] = varies ? std::move(values) : std::vector{values.front()};
  }
  return call;
}

bool Criterion::Holds(double own) const {
  switch (relation) {
    case Relation::kFlagSet:
      return own == 1;
    case Relation::kFlagClear:
      return own != 1;
    case Relation::kAtLeast:
      return own >= value;
    case Relation::kAtMost:
      return own <= value;
    case Relation::kRemainder:
      return std::fmod(own, modulus) == value;
    case Relation::kNoMultiple:
      return std::fmod(own, modulus) > 0;
    default:
      return own > 0 && !std::has_single_bit(static_cast<uint64_t>(own));
  }
}

RowSet Criterion::RowsOf(const ObservedCall& call) const {
  if (property >= call.values.size() || call.values[property].size() < 2)
    return Holds(call.Value(property, 0)) ? call.rows : RowSet();
  RowSet rows;
  const std::vector<double>& values = call.values[property];
  for (size_t row = 0; row < values.size(); ++row) rows[row] = Holds(values[row]);
  return rows;
}

Condition LearnCondition(const Properties& properties, const ConditionEvidence& evidence,
                         const Trusts& trusts, Proposing proposing) {
  if (evidence.failing.empty()) return {};
  return Learner(properties, evidence, trusts, proposing).Learn();
}

bool Meets(const ObservedCall& call, const Condition& condition) {
  RowSet rows = call.failed.any() ? call.failed : call.rows;
  for (const Criterion& criterion : condition) rows &= criterion.RowsOf(call);
  return rows.any() || condition.empty();
}

std::string ConditionText(const Properties& properties, const Condition& condition) {
  std::vector<std::string> clauses;
  for (auto criterion = condition.begin(); criterion != condition.end(); ++criterion) {
    const auto is_other_end = [&](const Criterion& other) {
      return &other != &*criterion && other.property == criterion->property &&
             other.IsThreshold() && criterion->IsThreshold();
    };
    const Property& property = properties[criterion->property];
    const auto other = std::ranges::find_if(condition, is_other_end);
    if (other == condition.end()) {
      clauses.push_back(CriterionText(property, *criterion));
    } else if (other > criterion) {
      const auto [low, high] = std::minmax(criterion->value, other->value);
      const bool is_count = property.kind != Property::Kind::kNumber;
      clauses.push_back(low == high && is_count ? Text("{} is {}", property.text, low)
                        : is_count
                            ? Text("{} is from {} to {}", property.text, low, high)
                            : Text("{} is from about {:.3g} to {:.3g}", property.text, low, high));
    }
  }
  return Join(clauses, " and ");
}

}  // namespace lastbit
