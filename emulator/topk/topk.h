// The indexer's choice of each token's best keys.
#pragma once

#include "emulator/indexer/problem.h"

namespace lastbit {

// What an index counts from.
enum class TopkOrigin { kSpan, kRow };
constexpr auto NamesOf(TopkOrigin) { return Names("span", "row"); }

struct TopkProblem {
  int64_t tokens = 0;
  int64_t columns = 0;
  int64_t k = 0;
  TopkOrigin origin = TopkOrigin::kSpan;
  std::vector<KeySpan> spans;
  std::vector<float> logits;            // [tokens][columns], if the kernel was given them.
  std::optional<IndexerProblem> fused;  // Otherwise, what it computed them from.

  // The column that index 0 means.
  int64_t Origin(int64_t token) const {
    return origin == TopkOrigin::kSpan ? spans[token].begin : 0;
  }
};

TopkProblem ResolveTopk(const Case& source);

// [tokens][k], ascending and then -1. Of equal logits, the earlier wins. Needs `problem.logits`.
std::vector<int64_t> SelectTopk(const TopkProblem& problem);

}  // namespace lastbit
