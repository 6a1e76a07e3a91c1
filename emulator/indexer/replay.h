// The indexer's order of arithmetic, and its replay.
#pragma once

#include "emulator/indexer/problem.h"
#include "numerics/matrix_unit.h"
#include "support/parallel.h"

namespace lastbit {

// Where a key's scale joins the sum over heads.
enum class KeyScaling {
  kLast,      // After the whole sum.
  kEachPair,  // After neighbouring chains are added, and before the rest of the tree.
};
constexpr auto NamesOf(KeyScaling) { return Names("last", "each-pair"); }

// Head h goes into chain h % chains, by one FMA. The chains are added as a balanced tree.
struct IndexerRecipe {
  MatrixUnit matrix_unit = MatrixUnit::kIeee;
  int chains = 1;
  // A chain starts with its second head: of a * b + c * d, nvcc fuses the first product.
  bool second_first = false;
  bool neighbors_first = true;  // The tree adds chains 0 and 1 first, else 0 and chains / 2.
  KeyScaling key_scaling = KeyScaling::kLast;
};

// Calls `visit(key, field)` for each key of a profile's [indexer] table.
template <class R, class Visit>
void ForEachIndexerField(R& recipe, Visit&& visit) {
  visit("matrix_unit", recipe.matrix_unit);
  visit("chains", recipe.chains);
  visit("second_first", recipe.second_first);
  visit("neighbors_first", recipe.neighbors_first);
  visit("key_scaling", recipe.key_scaling);
}

void Validate(const IndexerRecipe& recipe);

// [tokens][columns], as values of the problem's output format. Outside a span they are -inf.
std::vector<float> ReplayIndexer(const IndexerProblem& problem, const IndexerRecipe& recipe,
                                 const Execution& execution);

}  // namespace lastbit
