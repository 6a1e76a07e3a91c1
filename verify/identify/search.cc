#include "verify/identify/search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace lastbit {
namespace {

constexpr double kHasty = 0.2;
constexpr double kThorough = 1;
constexpr int64_t kMostStalled = 100'000'000'000;  // Work without gain before a climb gives up.
constexpr double kLeastGain = 1e-6;                // Above the rounding errors in a sum of costs.

std::vector<Sample> SamplesFor(const Stage& stage, const std::vector<Sample>& samples) {
  std::vector<Sample> chosen;
  std::ranges::copy_if(samples, std::back_inserter(chosen),
                       [&](const Sample& sample) { return sample.focus == stage.focus; });
  // Only files lack probes of the scores. A probe that the kernel declined leaves nothing to fit.
  const bool designed = std::ranges::count(samples, Focus::kScores, &Sample::focus) > 0;
  return designed ? chosen : samples;
}

std::vector<Move> SingleMoves() {
  std::vector<Move> moves;
  for (const Axis& axis : Axes()) moves.push_back({&axis});
  return moves;
}

// Long axes are left to the stages' costly moves.
std::vector<Move> PairMoves() {
  constexpr size_t kLongest = 7;
  std::vector<Move> moves;
  for (const Axis& first : Axes()) {
    for (const Axis& second : Axes()) {
      if (&first < &second && std::max(first.values.size(), second.values.size()) <= kLongest) {
        moves.push_back({&first, &second});
      }
    }
  }
  return moves;
}

}  // namespace

const std::vector<Mismatch>& Search::MismatchesOf(const Recipe& recipe,
                                                  std::span<const Sample> samples) {
  const auto same = [](const Sample& a, const Sample& b) {
    return a.observation == b.observation && a.tile.rows == b.tile.rows && a.compared == b.compared;
  };
  if (recipe != known_recipe_ || !std::ranges::equal(samples, known_samples_, same)) {
    known_recipe_ = recipe;
    known_samples_.assign(samples.begin(), samples.end());
    known_mismatches_ = CompareEach(recipe, samples, execution_.threads);
    for (const Sample& sample : samples) spent_ += sample.Work();
  }
  return known_mismatches_;
}

std::vector<Recipe> Search::Reach(const Recipe& from, const Move& move) const {
  std::vector<Recipe> recipes = Candidates(from, move);
  std::erase_if(recipes, [&](const Recipe& recipe) {
    return std::ranges::count(units_, recipe.matrix_unit) == 0;
  });
  return recipes;
}

void Search::Wander(Recipe& recipe, const Move& move) {
  const std::vector<Recipe> recipes = Reach(recipe, move);
  if (!recipes.empty()) recipe = random_.Pick(recipes);
}

double Search::Cost(const Recipe& recipe, std::span<const Sample> samples) {
  return Total(MismatchesOf(recipe, samples)).cost;
}

bool Search::Improve(Recipe& recipe, std::span<const Recipe> candidates,
                     std::span<const Sample> samples, double patience) {
  if (Exhausted()) return false;
  const std::vector<Mismatch>& own = MismatchesOf(recipe, samples);
  const double total = Total(own).cost;
  if (total == 0) return false;
  std::vector<size_t> order(samples.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) {
    return own[i].cost / std::cbrt(static_cast<double>(samples[i].Work()));
  });

  // In rounds of a fixed size, so that the bound that a candidate meets is the same in every run.
  constexpr int64_t kRound = 16;
  double lowest = total;
  const Recipe* best = nullptr;
  for (int64_t first = 0; first < std::ssize(candidates) && !Exhausted(); first += kRound) {
    const int64_t count = std::min(kRound, std::ssize(candidates) - first);
    std::vector<double> costs(count);
    std::vector<int64_t> work(count);
    ParallelFor(count, execution_.threads, [&](int64_t c) {
      Comparer comparer(candidates[first + c]);
      double own_so_far = 0;
      for (const size_t i : order) {
        costs[c] += comparer.Compare(samples[i]).cost;
        work[c] = comparer.Work();
        own_so_far += own[i].cost;
        // A candidate that has changed nothing yet may still help other samples.
        const double gain = own_so_far - costs[c];
        const bool behind =
            gain < kLeastGain && own_so_far >= (gain > -kLeastGain ? 2.5 : 1) * patience * total;
        if (behind || costs[c] > lowest - kLeastGain) {
          costs[c] = INFINITY;
          return;
        }
      }
    });
    for (int64_t c = 0; c < count; ++c) {
      spent_ += work[c];
      if (costs[c] > lowest - kLeastGain) continue;
      lowest = costs[c];
      best = &candidates[first + c];
    }
    if (execution_.progress) {
      execution_.progress(
          std::min(1.0, static_cast<double>(spent_) / static_cast<double>(budget_)));
    }
  }
  if (best != nullptr) recipe = *best;
  return best != nullptr;
}

bool Search::Descend(Recipe& recipe, std::span<const Move> moves, std::span<const Sample> samples,
                     double patience) {
  bool improved = false;
  for (size_t next = 0, idle = 0; idle < moves.size(); next = (next + 1) % moves.size()) {
    const bool better = Improve(recipe, Reach(recipe, moves[next]), samples, patience);
    idle = better ? 1 : idle + 1;
    improved |= better;
  }
  return improved;
}

void Search::RunStages(Recipe& recipe, const std::vector<Sample>& samples, bool costly) {
  for (const Stage& stage : Stages()) {
    const std::vector<Sample> own = SamplesFor(stage, samples);
    Descend(recipe, stage.moves, own, kHasty);
    for (const Move& move : costly ? stage.costly_moves : std::vector<Move>()) {
      if (Improve(recipe, Reach(recipe, move), own, kHasty)) {
        Descend(recipe, stage.moves, own, kHasty);
      }
    }
  }
}

bool Search::Kick(Recipe& recipe, const std::vector<Sample>& samples) {
  const Stage stage = random_.Pick(Stages());
  const std::vector<Sample> own = SamplesFor(stage, samples);
  const double before = Cost(recipe, own);
  if (before == 0) return false;
  for (int i = 0; i < 3; ++i) Wander(recipe, random_.Pick(stage.moves));
  Descend(recipe, stage.moves, own, kHasty);
  return Cost(recipe, own) < before - kLeastGain;
}

Recipe Search::Run(std::span<const Recipe> starts, const std::vector<Sample>& samples) {
  Recipe best = starts.front();
  Improve(best, starts.subspan(1), samples, kThorough);
  best = Climb(best, samples);
  double lowest = Cost(best, samples);
  // Wrong fields can make up for each other so well that no step leads out. Another start can.
  while (lowest > 0 && !Exhausted()) {
    Recipe recipe{.matrix_unit = best.matrix_unit};
    for (const char* name : {"accumulation", "tile", "traversal", "split_plan", "exp"}) {
      Wander(recipe, {&AxisNamed(name)});
    }
    recipe = Climb(recipe, samples);
    if (const double cost = Cost(recipe, samples); cost < lowest - kLeastGain) {
      best = recipe;
      lowest = cost;
    }
  }
  return best;
}

Recipe Search::Climb(Recipe recipe, const std::vector<Sample>& samples) {
  int64_t last_gain = spent_;
  Recipe best = recipe;
  double lowest = Cost(best, samples);
  // Each failure to improve calls on a dearer kind of step.
  constexpr int kKicksBeforePairs = 12;
  for (int failures = 0; lowest > 0 && !Exhausted() && spent_ - last_gain < kMostStalled;) {
    recipe = best;
    if (failures == 0 || failures == 2) {
      RunStages(recipe, samples, failures == 2);
    } else if (failures == 1) {
      Descend(recipe, SingleMoves(), samples, kHasty);
    } else if (failures == 3) {
      Descend(recipe, SingleMoves(), samples, kThorough);
    } else if (failures == 4 + kKicksBeforePairs) {
      for (const Move& move : PairMoves()) {
        Improve(recipe, Reach(recipe, move), samples, kHasty);
      }
    } else if (Kick(recipe, samples)) {
      RunStages(recipe, samples, false);
    } else {
      recipe = best;
    }
    const double cost = recipe == best ? lowest : Cost(recipe, samples);
    failures = cost < lowest - kLeastGain ? 0 : failures + 1;
    if (failures > 0) continue;
    last_gain = spent_;
    best = recipe;
    lowest = cost;
  }
  return best;
}

Recipe Search::Fit(std::span<const Recipe> starts, std::vector<Sample>& active,
                   const std::vector<Sample>& pool) {
  std::vector<Recipe> allowed(starts.begin(), starts.end());
  for (Recipe& start : allowed) {
    if (std::ranges::count(units_, start.matrix_unit) == 0) start.matrix_unit = units_.front();
  }
  Recipe recipe = Run(allowed, active);
  while (!Exhausted()) {
    const std::vector<Mismatch> mismatches = MismatchesOf(recipe, pool);
    std::vector<Sample> failing;
    for (size_t i = 0; i < pool.size(); ++i) {
      if (mismatches[i].differing > 0) failing.push_back(pool[i]);
    }
    if (failing.empty()) break;
    std::ranges::stable_sort(failing, {}, &Sample::Work);
    constexpr size_t kMostAdded = 6;
    for (size_t i = 0; i < std::min(failing.size(), kMostAdded); ++i) {
      if (failing[i].Work() <= 8 * failing[0].Work()) active.push_back(failing[i]);
    }
    // The new samples may tell apart starts that looked alike.
    allowed.insert(allowed.begin(), recipe);
    recipe = Run(allowed, active);
    allowed.erase(allowed.begin());
  }
  return recipe;
}

}  // namespace lastbit
