// Decodes keys or values for the oracle, a small panel at a time, while the one before is used.
#pragma once

#include <array>
#include <functional>

#include "emulator/attention/problem.h"
#include "support/simd.h"
#include "verify/ops/attention/budget/formulas/team.h"
#include "verify/ops/attention/budget/oracle_kernels.h"

namespace lastbit {

// Some elements of some keys of a block, laid out [key][stride]. The padding, and a position with
// no key, are zeros.
struct Panel {
  int first_key;
  int keys;
  int offset;
  int elements;
  int stride;
  double* exact;
  float* values;
};

class OperandReader {
 public:
  // Each cut suits one product. Either way, a key's panels come in order of element.
  enum class Cut {
    kFewKeys,      // For sums over elements. A panel has `exact`, and magnitudes in `values`.
    kFewElements,  // The same, for sums over keys.
    // For sums over each half of the elements. A panel has only `values`, which are signed. fp32
    // rounds an exactly dequantised value once.
    kHalves,
  };

  // Reads the leading `width` elements of `source`, which holds the problem's keys or values.
  OperandReader(const AttentionProblem& problem, const RowTile& tile, const RowSource& source,
                int width, Dequantization form, Cut cut);

  // Calls `visit(panel, next)` for each panel of `count` positions. Handing `next` to a product
  // lets that decode the next panel as it goes.
  void Read(int64_t first, int count, const std::function<void(const Panel&, Decoding&)>& visit);

  // The largest magnitude so far, except with kHalves. Refuses operands that are not finite.
  float Largest() const;

 private:
  // A run of elements that lies in one part of the rows.
  struct Run {
    int offset;
    int elements;
    size_t part;
    int offset_in_part;
  };
  using Starts = std::vector<std::array<const std::byte*, kBlockKeys>>;  // [part][key]

  void CutRuns();
  void Locate(int64_t first, Starts& starts) const;
  void Stage(int64_t first, int count);
  Decoding DecodingOf(const Run& run, const Panel& panel) const;

  const AttentionProblem& problem_;
  const RowTile& tile_;
  const RowSource& source_;
  int width_;
  int stride_;
  Dequantization form_;
  Cut cut_;
  int panel_width_;
  bool in_place_;  // Panels come straight from the stored codes, and not from `staged_`.
  bool keeps_scales_;
  bool shares_scales_;  // Every row has the same.

  std::vector<Run> runs_;
  Starts starts_;
  Starts next_starts_;
  int64_t next_first_ = -1;
  Array<float> staged_;  // [key][stride_]
  Array<float> scales_;
  alignas(64) double exact_[2][kPanelSize];
  alignas(64) float values_[2][kPanelSize];
  float largest_ = 0;
};

}  // namespace lastbit
