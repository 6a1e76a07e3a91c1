// A local search for the recipe that reproduces a set of samples.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "support/parallel.h"
#include "support/random.h"
#include "verify/identify/axes.h"
#include "verify/identify/observation.h"

namespace lastbit {

// The result depends on neither the clock nor the thread count: effort is counted in replayed
// multiply-accumulates.
class Search {
 public:
  // It tries no matrix unit but `units`.
  Search(int64_t budget, std::vector<MatrixUnit> units, const Execution& execution)
      : budget_(budget), units_(std::move(units)), execution_(execution) {}

  // The closest recipe that it finds from the best of `starts`. It fits `active`, which should be
  // quick to replay, and adds to it samples of `pool` for as long as any disagree.
  Recipe Fit(std::span<const Recipe> starts, std::vector<Sample>& active,
             const std::vector<Sample>& pool);

  // The candidates of `move` that have one of its units.
  std::vector<Recipe> Reach(const Recipe& from, const Move& move) const;

  bool Exhausted() const { return spent_ >= budget_; }

 private:
  // Returns once `samples` match or the budget is spent.
  Recipe Run(std::span<const Recipe> starts, const std::vector<Sample>& samples);

  // Returns once `samples` match, or it has long gained nothing.
  Recipe Climb(Recipe recipe, const std::vector<Sample>& samples);

  // Draws some fields of one stage anew, descends from there, and says if that stage gained.
  bool Kick(Recipe& recipe, const std::vector<Sample>& samples);

  // Moves `recipe` to the candidate that lowers the cost most, if any does. A candidate is dropped
  // early if it gains nothing on the worst samples, which hold the share `patience` of the cost.
  bool Improve(Recipe& recipe, std::span<const Recipe> candidates, std::span<const Sample> samples,
               double patience);

  // Repeats the moves until none helps.
  bool Descend(Recipe& recipe, std::span<const Move> moves, std::span<const Sample> samples,
               double patience);

  // One pass over the stages, each on its own samples.
  void RunStages(Recipe& recipe, const std::vector<Sample>& samples, bool costly);

  // Moves `recipe` to a random candidate, if there is one.
  void Wander(Recipe& recipe, const Move& move);

  double Cost(const Recipe& recipe, std::span<const Sample> samples);
  const std::vector<Mismatch>& MismatchesOf(const Recipe& recipe, std::span<const Sample> samples);

  int64_t budget_;
  std::vector<MatrixUnit> units_;
  int64_t spent_ = 0;
  const Execution& execution_;
  Random random_{1};

  // The last recipe compared in full, which most moves leave as it is.
  Recipe known_recipe_;
  std::vector<Sample> known_samples_;
  std::vector<Mismatch> known_mismatches_;
};

}  // namespace lastbit
