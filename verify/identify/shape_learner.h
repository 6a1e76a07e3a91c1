// Finding the recipes of the shapes that the first probes did not have. A library chooses tiles by
// shape, and Triton its layouts.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "verify/identify/identify.h"

namespace lastbit {

// A kernel that reports splitting some calls and not others may have a recipe for each. Keeps the
// probes that it treated as it did `call`, if there are any.
Observations SplitLike(const AttentionProblem& call, Observations probes);

class ShapeLearner {
 public:
  using Prober = std::function<Observations(const AttentionProblem& like)>;

  // `probes` are those that the first recipe was found from.
  ShapeLearner(const Observations& probes, Prober prober, const IdentifySettings& settings);

  // Replaces the recipes of `found` by ones that also fit the samples that differed under
  // `profile`, where it can. Says whether it explained anything.
  bool Learn(const std::vector<Sample>& differing, const std::vector<Sample>& matching,
             const Profile& profile, Identification& found);

 private:
  // Calls that are taken to share one recipe.
  struct Family {
    ShapeCondition shapes;
    std::vector<Sample> samples;  // From the suite.
    Observations probes;
    bool given_up = false;
    std::map<size_t, bool> fits;  // By recipe, once that is known.
  };

  Family& FamilyOf(const AttentionProblem& problem);
  void Keep(const std::vector<Sample>& samples, size_t most_each);
  size_t IndexOf(const Recipe& recipe);
  bool Fits(Family& family, size_t recipe) const;
  bool Explain(Family& family);
  ShapeCondition WidestCondition(const Family& family, size_t recipe,
                                 const std::vector<size_t>& assigned);
  void Write(Identification& found);

  Prober prober_;
  IdentifySettings settings_;
  std::vector<Family> families_;
  std::vector<Recipe> recipes_;
  int searches_in_vain_ = 0;
};

}  // namespace lastbit
