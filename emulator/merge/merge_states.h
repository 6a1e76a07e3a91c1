// The merge of attention states: outputs over disjoint keys, each with its LSE.
#pragma once

#include <cmath>

#include "emulator/attention/problem.h"
#include "emulator/case/lse_layout.h"

namespace lastbit {

// Either infinity marks a part that saw no key. Its output may then hold anything.
inline bool MarksEmpty(double lse) { return std::isinf(lse); }

struct MergeProblem {
  int64_t tokens = 0;
  int heads = 0;
  int64_t width = 0;
  LseBase lse_base = LseBase::kE;
  LseLayout lse_layout = LseLayout::kTokensHeads;
  Format out_format = kBf16;
  std::vector<AttentionOutputs> parts;

  int64_t Rows() const { return tokens * heads; }
};

MergeProblem ResolveMerge(const Case& source, LseBase usual_base);

// The case's `lse`, as [tokens][heads].
std::vector<float> StoredLse(const Case& source, const MergeProblem& problem);

// All parts at once in IEEE fp32, rounded once. A row with no keys gives 0 and `empty_lse`.
AttentionOutputs MergeStates(const MergeProblem& problem, float empty_lse = -INFINITY);

Case WithMerged(Case source, const MergeProblem& problem, const AttentionOutputs& merged);

}  // namespace lastbit
