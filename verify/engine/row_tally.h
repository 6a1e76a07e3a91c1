// What any judge of rows counts, and what follows from that if no row fails.
#pragma once

#include "verify/engine/result.h"

namespace lastbit {

struct RowTally {
  int64_t live = 0;                  // Rows whose reference is not zero.
  int64_t blind = 0;                 // Of those, the ones in which zeros would pass.
  std::vector<int64_t> blind_parts;  // Requests or tokens, most of whose live rows are blind.

  void Add(bool is_live, bool sees_zeros) {
    live += is_live ? 1 : 0;
    blind += is_live && !sees_zeros ? 1 : 0;
  }
  void AddPart(int64_t index, const RowTally& part) {
    live += part.live;
    blind += part.blind;
    if (2 * part.blind > part.live) blind_parts.push_back(index);
  }
  double BlindShare() const {
    return live > 0 ? static_cast<double>(blind) / static_cast<double>(live) : 0;
  }

  // Gives `result`, which has its worst ratio, the verdict `pass` or `inconclusive`.
  void Conclude(CaseResult& result) const {
    if (!blind_parts.empty()) {
      result.verdict = Verdict::kInconclusive;
      result.summary = Text("the budget is so wide that zeros would pass in {:.3g}% of the rows",
                            100 * BlindShare());
      return;
    }
    result.verdict = Verdict::kPass;
    result.summary = Text("the worst error is {:.2f} of its allowance", result.worst_ratio);
    if (blind == 0) return;
    result.notes.push_back(
        Text("Zeros would also pass in {} of {} rows ({:.3g}%).", blind, live, 100 * BlindShare()));
  }
};

}  // namespace lastbit
