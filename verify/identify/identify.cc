#include "verify/identify/identify.h"

#include <algorithm>
#include <set>

#include "support/random.h"
#include "verify/identify/search.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

// In multiply-accumulates. The whole budget takes about half a minute on two cores.
constexpr double kBudget = 6e11;
constexpr int64_t kActiveWork = 40'000'000;
constexpr int64_t kSettlingWork = 400'000'000;

// As many of `samples` as `work` allows, and at least one, spread over their lengths.
std::vector<Sample> Spread(std::vector<Sample> samples, int64_t work) {
  if (samples.empty()) return {};
  const Sample cheapest = *std::ranges::min_element(samples, {}, [](const Sample& sample) {
    return std::pair(sample.tile.length < 2, sample.Work());
  });
  Random(1).Shuffle(samples);
  std::vector<Sample> chosen;
  for (const Sample& sample : samples) {
    if (sample.Work() > work / 2) continue;
    chosen.push_back(sample);
    work -= sample.Work();
  }
  return chosen.empty() ? std::vector{cheapest} : chosen;
}

std::vector<Sample> AllSamples(const Observations& observations) {
  std::vector<Sample> samples;
  for (const auto& seen : observations) {
    std::ranges::copy(SamplesOf(seen), std::back_inserter(samples));
  }
  return samples;
}

// The samples of one of a kernel's variants, and the recipe fitted to them.
struct Variant {
  Recipe recipe;
  bool started = false;
  std::vector<Sample> whole;   // Every sample that the search may use.
  std::vector<Sample> pool;    // Those and their sketches.
  std::vector<Sample> active;  // Those that it tries each candidate on.
};

class Identifier {
 public:
  explicit Identifier(const IdentifySettings& settings)
      : settings_(settings),
        search_(static_cast<int64_t>(kBudget * settings.effort), settings.units,
                settings.execution) {}

  void Add(const std::vector<Sample>& samples, bool are_sketches = false) {
    for (const Sample& sample : samples) {
      Variant& variant = VariantOf(sample);
      if (!are_sketches) query_widths_.insert(sample.observation->problem.qk_width);
      if (!are_sketches) variant.whole.push_back(sample);
      variant.pool.push_back(sample);
      constexpr int64_t kShort = 640;
      const bool quick = are_sketches || sample.focus == Focus::kScores;
      if (!variant.started && quick && sample.tile.length <= kShort)
        variant.active.push_back(sample);
    }
  }

  void AddProbes(const Observations& probes) {
    Add(FirstSamples(probes));
    for (const auto& probe : probes) Add(SketchesOf(*probe), true);
  }

  void Fit() {
    for (Variant* variant : {&plain_, &fp8_}) {
      if (variant->pool.empty()) continue;
      std::vector<Recipe> starts = StartsFor(variant->whole.front().observation->problem);
      if (variant->started) {
        starts = {variant->recipe};
      } else if (plain_.started) {
        starts.insert(starts.begin(), plain_.recipe);
      }
      if (variant->active.empty()) variant->active = Spread(variant->whole, kActiveWork);
      variant->recipe = search_.Fit(starts, variant->active, variant->pool);
      variant->started = true;
    }
  }

  bool Exhausted() const { return search_.Exhausted(); }

  Mismatch Compare(const std::vector<Sample>& samples) {
    Mismatch total;
    for (const Variant* variant : {&plain_, &fp8_}) {
      std::vector<Sample> own = samples;
      std::erase_if(own, [&](const Sample& sample) { return &VariantOf(sample) != variant; });
      total += Compare(variant->recipe, own);
    }
    return total;
  }

  Identification Finish(const Mismatch& held_out, bool refitted) {
    for (Variant* variant : {&plain_, &fp8_}) {
      if (!variant->started) continue;
      if (!AdoptRecordedPlan(*variant)) DropUnshownPlan(*variant);
      if (variant->recipe.matrix_unit == MatrixUnit::kIeee) {
        PreferUnlessShown(*variant, [&](Recipe& to) { to.matrix_unit = settings_.units.front(); });
      }
    }
    Identification found;
    found.held_out = held_out;
    found.refitted = refitted;
    found.rejected_plan = rejected_plan_;
    found.query_widths.assign(query_widths_.begin(), query_widths_.end());
    found.searched = Compare(plain_.recipe, plain_.whole);
    found.searched += Compare(fp8_.recipe, fp8_.whole);
    if (plain_.started && fp8_.started) plain_.recipe.cache_scale = fp8_.recipe.cache_scale;
    found.recipe = plain_.started ? plain_.recipe : fp8_.recipe;
    if (fp8_.started && fp8_.recipe != found.recipe) found.fp8_cache_recipe = fp8_.recipe;
    if (settings_.find_unsettled) found.unsettled = Unsettled();
    return found;
  }

 private:
  Variant& VariantOf(const Sample& sample) {
    return HasFp8Cache(sample.observation->problem) ? fp8_ : plain_;
  }

  Mismatch Compare(const Recipe& recipe, std::span<const Sample> samples) const {
    return Total(CompareEach(recipe, samples, settings_.execution.threads));
  }

  std::vector<Recipe> StartsFor(const AttentionProblem& problem) const {
    std::vector<Recipe> starts;
    for (const Profile& profile : settings_.known)
      starts.push_back(RequireRecipe(profile, problem));
    starts.insert(starts.end(), settings_.starts.begin(), settings_.starts.end());
    return starts;
  }

  // Makes the change to a plainer recipe, unless the data speak against it. A recipe that is not
  // exact can gain a little from anything, so there they must speak clearly.
  void PreferUnlessShown(Variant& variant, const Change& change) const {
    Recipe plainer = variant.recipe;
    change(plainer);
    if (plainer == variant.recipe) return;
    const int64_t own = Compare(variant.recipe, variant.whole).differing;
    if (Compare(plainer, variant.whole).differing <= 2 * own) variant.recipe = plainer;
  }

  // Wrong ranges can fit far better than none. But they change the maxima against which weights are
  // rounded, so the right ones leave next to no word of ordinary rows differing.
  void DropUnshownPlan(Variant& variant) {
    constexpr double kMatchOfRightRanges = 0.999;
    const Change& unsplit = AxisNamed("split_plan").values.front();
    PreferUnlessShown(variant, unsplit);
    if (variant.recipe.split_plan == SplitPlan::kNone) return;
    std::vector<Sample> ordinary = variant.whole;
    std::erase_if(ordinary, [](const Sample& sample) {
      return sample.focus != Focus::kStructure && sample.focus != Focus::kAny;
    });
    if (Compare(variant.recipe, ordinary).MatchRate() >= kMatchOfRightRanges) return;
    rejected_plan_ = variant.recipe.split_plan;
    unsplit(variant.recipe);
  }

  // Recorded splits hide the plan from the outputs, but show it themselves. Says if they do.
  static bool AdoptRecordedPlan(Variant& variant) {
    std::vector<const AttentionProblem*> split;
    bool all_recorded = true;
    for (const Sample& sample : variant.whole) {
      const AttentionProblem& problem = sample.observation->problem;
      const size_t recorded = problem.requests[sample.tile.request].split_starts.size();
      all_recorded = all_recorded && recorded > 0;
      if (recorded > 1 && std::ranges::count(split, &problem) == 0) split.push_back(&problem);
    }
    const auto explained = [&](const Recipe& recipe) {
      return std::ranges::count_if(split, [&](const AttentionProblem* problem) {
        AttentionProblem unrecorded = *problem;
        for (Request& request : unrecorded.requests) request.split_starts.clear();
        return PlanSplits(unrecorded, recipe) == PlanSplits(*problem, recipe);
      });
    };
    // Otherwise the outputs had their say on the plan.
    if (all_recorded) {
      for (const Recipe& candidate : Candidates(variant.recipe, {&AxisNamed("split_plan")})) {
        if (explained(candidate) > explained(variant.recipe)) variant.recipe = candidate;
      }
    }
    return explained(variant.recipe) > 0;
  }

  // Values that differ from the recipe's own only at the very edges are no rivals.
  static bool IsTwin(const Recipe& recipe, const Recipe& other) {
    const auto twins = [](Division a, Division b) {
      return std::minmax({a, b}) == std::pair(Division::kRcp, Division::kDivFull);
    };
    return (other.empty_output == EmptyOutput::kZeroOrNan &&
            recipe.empty_output != other.empty_output) ||
           twins(recipe.division, other.division) ||
           twins(recipe.merge_division, other.merge_division);
  }

  // Whether some other value on `axis` does exactly as well on every one of `samples`.
  bool HasRival(const Axis& axis, const Recipe& recipe, const std::vector<Sample>& samples,
                const std::vector<Mismatch>& own) const {
    return std::ranges::any_of(search_.Reach(recipe, {&axis}), [&](const Recipe& rival) {
      if (IsTwin(recipe, rival)) return false;
      Comparer comparer(rival);
      for (size_t i = 0; i < samples.size(); ++i) {
        if (comparer.Compare(samples[i]).differing != own[i].differing) return false;
      }
      return true;
    });
  }

  std::vector<std::string> Unsettled() const {
    const int threads = settings_.execution.threads;
    std::vector<char> open(Axes().size(), 1);
    for (const Variant* variant : {&plain_, &fp8_}) {
      if (!variant->started) continue;
      std::vector<Sample> samples = variant->active;
      std::ranges::copy(Spread(variant->pool, kSettlingWork), std::back_inserter(samples));
      const std::vector<Mismatch> own = CompareEach(variant->recipe, samples, threads);
      ParallelFor(std::ssize(open), threads, [&](int64_t i) {
        if (open[i] != 0 && !HasRival(Axes()[i], variant->recipe, samples, own)) open[i] = 0;
      });
    }
    std::vector<std::string> names;
    for (size_t i = 0; i < open.size(); ++i) {
      if (open[i] != 0) names.push_back(Axes()[i].name);
    }
    return names;
  }

  const IdentifySettings& settings_;
  Search search_;
  Variant plain_;
  Variant fp8_;
  std::set<int> query_widths_;
  std::optional<SplitPlan> rejected_plan_;
};

}  // namespace

std::vector<Sample> FirstSamples(const Observations& probes) {
  std::vector<Sample> samples = AllSamples(probes);
  std::erase_if(samples, [](const Sample& sample) { return !sample.IsFirstOfRequest(); });
  return samples;
}

Identification IdentifyFromFiles(const Observations& files, const IdentifySettings& settings) {
  std::vector<Sample> searched;
  std::vector<Sample> held_out;
  for (Sample sample : AllSamples(files)) {
    // Every fourth row, starting elsewhere in each request so that no head is always left out.
    const std::bitset<kTileRows> held = 0x2222U << (sample.tile.request % 3);
    const std::bitset<kTileRows> rows = sample.compared;
    sample.compared = rows & ~held;
    searched.push_back(sample);
    sample.compared = rows & held;
    if (sample.compared.any()) held_out.push_back(sample);
  }
  if (searched.empty()) Refuse("the cases have no rows to identify a recipe from");
  Identifier identifier(settings);
  identifier.Add(searched);
  identifier.Fit();
  const Mismatch unseen = identifier.Compare(held_out);
  const bool refit = unseen.differing > 0 && !identifier.Exhausted();
  if (refit) {
    identifier.Add(held_out);
    identifier.Fit();
  }
  return identifier.Finish(unseen, refit);
}

Identification IdentifyFromProbes(const std::function<Observations(int)>& probe,
                                  const IdentifySettings& settings) {
  constexpr int kMostRounds = 6;
  Identifier identifier(settings);
  Observations seen = probe(0);
  for (int round = 1;; ++round) {
    identifier.AddProbes(seen);
    identifier.Fit();
    seen = probe(round);
    const Mismatch unseen = identifier.Compare(FirstSamples(seen));
    if (unseen.differing == 0 || identifier.Exhausted() || round == kMostRounds) {
      return identifier.Finish(unseen, false);
    }
  }
}

std::optional<Recipe> FitExactly(const Observations& probes, const std::vector<Sample>& others,
                                 const IdentifySettings& settings) {
  Identifier identifier(settings);
  identifier.AddProbes(probes);
  identifier.Add(others);
  identifier.Fit();
  const Identification found = identifier.Finish({}, false);
  return found.FitsEveryWord() ? std::optional(found.recipe) : std::nullopt;
}

}  // namespace lastbit
