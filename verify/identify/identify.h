// Working out a kernel's recipe from what it returns.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "emulator/attention/recipe.h"
#include "support/parallel.h"
#include "verify/identify/observation.h"
#include "verify/profile/profile.h"

namespace lastbit {

using Observations = std::vector<std::shared_ptr<const Observation>>;

struct IdentifySettings {
  // Where the search starts. Fields that the data cannot settle keep the closest one's values.
  std::vector<Recipe> starts = {Recipe()};
  std::vector<Profile> known = {};  // Their recipes for the shape at hand are tried before those.
  std::vector<MatrixUnit> units = AllOf<MatrixUnit>();  // That the device has.
  double effort = 1;  // A multiple of the usual limit on the search.
  bool find_unsettled = true;
  Execution execution;
};

// How a live kernel fared under `verify --suite quick --tier exact` with the recipe.
struct SuiteTally {
  int64_t passed = 0;
  std::vector<std::string> differing;  // The ids of trials that only the recipe gets wrong,
  std::vector<std::string> wrong;      // and of those that the kernel fails under any recipe.
  std::vector<std::string> holds_for;  // Shapes of which every trial passed: "1-32 heads".

  size_t Failures() const { return differing.size() + wrong.size(); }
};

struct Identification {
  Recipe recipe;
  std::optional<Recipe> fp8_cache_recipe;
  std::vector<RecipeOverride> overrides;

  Mismatch searched;  // Of the final recipe, on all data that it was fitted to.
  Mismatch held_out;  // On data that the search had not seen.
  // The held-out data disagreed, so it was fitted too. `held_out` is the figure from before.
  bool refitted = false;

  std::vector<std::string> unsettled;  // Fields for which another value fits just as well.

  std::optional<SplitPlan> rejected_plan;  // It fitted better than none, but not well.

  std::vector<int> query_widths;  // Those observed, in rising order.

  std::optional<SuiteTally> suite;

  bool FitsEveryWord() const {
    return searched.compared > 0 && searched.differing == 0 &&
           (refitted || held_out.differing == 0);
  }

  // A fit that no unseen word could have contradicted confirms nothing.
  bool IsExact() const {
    return FitsEveryWord() && held_out.compared > 0 &&
           (!suite || (suite->passed > 0 && suite->Failures() == 0));
  }
};

// The first tile of each request.
std::vector<Sample> FirstSamples(const Observations& probes);

// A quarter of the rows are held out.
Identification IdentifyFromFiles(const Observations& files, const IdentifySettings& settings);

// `probe(round)` runs the kernel on a fresh set of probes. Each set is first held out, and joins
// the search only if it disagrees.
Identification IdentifyFromProbes(const std::function<Observations(int)>& probe,
                                  const IdentifySettings& settings);

// A recipe that reproduces all of these, which have one type of cache, if the search finds one.
std::optional<Recipe> FitExactly(const Observations& probes, const std::vector<Sample>& others,
                                 const IdentifySettings& settings);

}  // namespace lastbit
