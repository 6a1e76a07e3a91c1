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

namespace lastbit {

using Observations = std::vector<std::shared_ptr<const Observation>>;

struct IdentifySettings {
  // Where the search starts. Fields that the data cannot settle keep the closest one's values.
  std::vector<Recipe> starts = {Recipe()};
  double effort = 1;  // A multiple of the usual limit on the search.
  bool find_unsettled = true;
  Execution execution;
};

struct Identification {
  Recipe recipe;
  std::optional<Recipe> fp8_cache_recipe;

  Mismatch searched;  // Of the final recipe, on all data that it was fitted to.
  Mismatch held_out;  // On data that the search had not seen.
  // The held-out data disagreed, so it was fitted too. `held_out` is the figure from before.
  bool refitted = false;

  std::vector<std::string> unsettled;  // Fields for which another value fits just as well.

  std::vector<int> query_widths;  // Those observed, in rising order.

  bool FitsEveryWord() const {
    return searched.compared > 0 && searched.differing == 0 &&
           (refitted || held_out.differing == 0);
  }

  // A fit that no unseen word could have contradicted confirms nothing.
  bool IsExact() const { return FitsEveryWord() && held_out.compared > 0; }
};

// A quarter of the rows are held out.
Identification IdentifyFromFiles(const Observations& files, const IdentifySettings& settings);

// `probe(round)` runs the kernel on a fresh set of probes. Each set is first held out, and joins
// the search only if it disagrees.
Identification IdentifyFromProbes(const std::function<Observations(int)>& probe,
                                  const IdentifySettings& settings);

}  // namespace lastbit
