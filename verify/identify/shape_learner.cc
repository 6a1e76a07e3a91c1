#include "verify/identify/shape_learner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "verify/profile/clauses.h"

namespace lastbit {
namespace {

// In the order in which they are likely to matter.
constexpr std::array kFamilyKeys = {
    ShapeKey::kQueryBits, ShapeKey::kCacheBits, ShapeKey::kTokenScales, ShapeKey::kGroup,
    ShapeKey::kPageSize,  ShapeKey::kWidth,     ShapeKey::kQueries,     ShapeKey::kSplits};

// Blocks are padded to a power of two, and have at least 16 rows.
ShapeRange PaddedAlike(int64_t size) {
  constexpr int64_t kSmallestBlock = 16;
  if (size <= kSmallestBlock) return {1, kSmallestBlock};
  const auto block = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  return {block / 2 + 1, block};
}

ShapeCondition FamilyShapes(const CallShape& shape) {
  ShapeCondition family;
  for (const ShapeKey key : kFamilyKeys) family.ranges[key] = {shape[key], shape[key]};
  for (const ShapeKey key : {ShapeKey::kGroup, ShapeKey::kWidth}) {
    family.ranges[key] = PaddedAlike(shape[key]);
  }
  if (shape[ShapeKey::kQueries] > 1) family.ranges[ShapeKey::kQueries] = {2, INT64_MAX};
  family.ranges[ShapeKey::kSplits] =
      shape[ShapeKey::kSplits] > 1 ? ShapeRange{2, INT64_MAX} : ShapeRange{0, 1};
  return family;
}

bool Overlap(const ShapeCondition& a, const ShapeCondition& b) {
  return std::ranges::all_of(kFamilyKeys, [&](ShapeKey key) {
    return a.ranges[key].low <= b.ranges[key].high && b.ranges[key].low <= a.ranges[key].high;
  });
}

std::vector<std::string> KeysThatDiffer(const Recipe& one, const Recipe& other) {
  std::vector<std::string> values;
  ForEachField(one, [&](std::string_view, const auto& field) { values.push_back(TomlOf(field)); });
  std::vector<std::string> keys;
  auto value = values.begin();
  ForEachField(other, [&](std::string_view key, const auto& field) {
    if (*value++ != TomlOf(field)) keys.emplace_back(key);
  });
  return keys;
}

}  // namespace

Observations SplitLike(const AttentionProblem& call, Observations probes) {
  const auto differs = [&](const auto& probe) {
    return (probe->problem.num_kv_splits > 1) != (call.num_kv_splits > 1);
  };
  if (!std::ranges::all_of(probes, differs)) std::erase_if(probes, differs);
  return probes;
}

ShapeLearner::ShapeLearner(const Observations& probes, Prober prober,
                           const IdentifySettings& settings)
    : prober_(std::move(prober)), settings_(settings) {
  constexpr double kShareOfEffort = 0.2;  // For each family.
  settings_.effort *= kShareOfEffort;
  settings_.find_unsettled = false;
  settings_.execution.progress = {};
  for (const auto& probe : probes) FamilyOf(probe->problem).probes.push_back(probe);
}

ShapeLearner::Family& ShapeLearner::FamilyOf(const AttentionProblem& problem) {
  const ShapeCondition shapes = FamilyShapes(CallShapeOf(problem));
  const auto family = std::ranges::find(families_, shapes, &Family::shapes);
  if (family != families_.end()) return *family;
  families_.emplace_back().shapes = shapes;
  return families_.back();
}

void ShapeLearner::Keep(const std::vector<Sample>& samples, size_t most_each) {
  std::map<ptrdiff_t, size_t> kept;
  for (const Sample& sample : samples) {
    Family& family = FamilyOf(sample.observation->problem);
    if (kept[&family - families_.data()]++ >= most_each) continue;
    family.samples.push_back(sample);
    family.fits.clear();
  }
}

size_t ShapeLearner::IndexOf(const Recipe& recipe) {
  if (std::ranges::count(recipes_, recipe) == 0) recipes_.push_back(recipe);
  return std::ranges::find(recipes_, recipe) - recipes_.begin();
}

bool ShapeLearner::Fits(Family& family, size_t recipe) const {
  const auto fits = [&](const std::vector<Sample>& samples) {
    return Total(CompareEach(recipes_[recipe], samples, settings_.execution.threads)).differing ==
           0;
  };
  if (!family.fits.contains(recipe)) {
    family.fits[recipe] = fits(family.samples) && fits(FirstSamples(family.probes));
  }
  return family.fits[recipe];
}

bool ShapeLearner::Explain(Family& family) {
  constexpr int kMostSearchesInVain = 3;
  for (size_t recipe = 0; recipe < recipes_.size(); ++recipe) {
    if (Fits(family, recipe)) return true;
  }
  if (family.given_up || family.samples.empty() || searches_in_vain_ >= kMostSearchesInVain) {
    return false;
  }
  // The suite's inputs hide the last bits, so many a wrong recipe would fit them alone.
  if (family.probes.empty()) {
    const AttentionProblem& like = family.samples.front().observation->problem;
    family.probes = SplitLike(like, prober_(like));
  }
  IdentifySettings settings = settings_;
  settings.known.clear();
  settings.starts.insert(settings.starts.begin(), recipes_.rbegin(), recipes_.rend());
  std::optional<Recipe> recipe = FitExactly(family.probes, family.samples, settings);
  // Probes have one query a request, for which there may be another kernel.
  if (!recipe && !family.probes.empty() && family.shapes.ranges[ShapeKey::kQueries].low > 1) {
    family.probes.clear();
    recipe = FitExactly({}, family.samples, settings);
  }
  family.fits.clear();
  family.given_up = !recipe;
  searches_in_vain_ += recipe ? 0 : 1;
  if (recipe) IndexOf(*recipe);
  return recipe.has_value();
}

// It covers `family`, and none that has a fitting recipe already and would lose by this one.
ShapeCondition ShapeLearner::WidestCondition(const Family& family, size_t recipe,
                                             const std::vector<size_t>& assigned) {
  std::vector<const ShapeCondition*> others;
  for (size_t i = 0; i < families_.size(); ++i) {
    if (Fits(families_[i], assigned[i]) && !Fits(families_[i], recipe)) {
      others.push_back(&families_[i].shapes);
    }
  }
  const auto is_clear = [&](const ShapeCondition& condition) {
    return std::ranges::none_of(others,
                                [&](const auto* other) { return Overlap(condition, *other); });
  };
  ShapeCondition condition = family.shapes;
  for (auto key = kFamilyKeys.rbegin(); key != kFamilyKeys.rend(); ++key) {
    const ShapeRange own = condition.ranges[*key];
    for (const ShapeRange wider : {ShapeRange(), {own.low, INT64_MAX}, {INT64_MIN, own.high}}) {
      condition.ranges[*key] = wider;
      if (is_clear(condition)) break;
      condition.ranges[*key] = own;
      if (IsFlag(*key)) break;
    }
  }
  return condition;
}

void ShapeLearner::Write(Identification& found) {
  // Those that fit more families come first, and then the later ones, which know more.
  std::vector<std::pair<ptrdiff_t, size_t>> ranking;
  for (size_t recipe = 0; recipe < recipes_.size(); ++recipe) {
    ranking.emplace_back(
        std::ranges::count_if(families_, [&](Family& family) { return Fits(family, recipe); }),
        recipe);
  }
  std::ranges::sort(ranking, std::greater());
  found.recipe = recipes_[ranking.front().second];
  found.fp8_cache_recipe.reset();
  found.overrides.clear();
  std::vector<size_t> assigned(families_.size(), ranking.front().second);
  std::vector<std::string> keys;  // An override also undoes those before it.
  for (const auto& [count, recipe] : ranking) {
    for (size_t i = 0; i < families_.size(); ++i) {
      if (Fits(families_[i], assigned[i]) || !Fits(families_[i], recipe)) continue;
      const ShapeCondition when = WidestCondition(families_[i], recipe, assigned);
      for (size_t other = 0; other < families_.size(); ++other) {
        if (Overlap(when, families_[other].shapes)) assigned[other] = recipe;
      }
      for (std::string& key : KeysThatDiffer(found.recipe, recipes_[recipe])) {
        if (std::ranges::count(keys, key) == 0) keys.push_back(std::move(key));
      }
      found.overrides.push_back({when, keys, recipes_[recipe]});
    }
  }
}

bool ShapeLearner::Learn(const std::vector<Sample>& differing, const std::vector<Sample>& matching,
                         const Profile& profile, Identification& found) {
  constexpr size_t kMostMatching = 16;
  constexpr size_t kMostDiffering = 24;
  Keep(differing, kMostDiffering);
  Keep(matching, kMostMatching);
  for (const Family& family : families_) {
    const Observation& seen =
        family.samples.empty() ? *family.probes.front() : *family.samples.front().observation;
    IndexOf(RequireRecipe(profile, seen.problem));
  }
  for (Family& family : families_) family.given_up = !Explain(family);
  const bool gained = std::ranges::any_of(differing, [&](const Sample& sample) {
    return !FamilyOf(sample.observation->problem).given_up;
  });
  if (gained) Write(found);
  return gained;
}

}  // namespace lastbit
