// A row as runs of consecutive keys, each with a factor of its own on its weights.
#pragma once

#include "verify/ops/attention/symptoms/row.h"

namespace lastbit::symptoms {

// The reference's weights and output, summed over any run of the row's keys.
class RunSums {
 public:
  explicit RunSums(const Row& row);

  double Weight(KeyRange run) const {
    return weights_[Place(run.end)] - weights_[Place(run.begin)];
  }
  void AddOutput(KeyRange run, double factor, Numbers& sum) const;
  // Over the keys before `key`.
  const double* OutputBefore(int64_t key) const { return &outputs_[Place(key) * columns_]; }

 private:
  int64_t Place(int64_t key) const { return std::clamp(key, band_.begin, band_.end) - band_.begin; }

  KeyRange band_;
  size_t columns_;
  Numbers weights_;
  Numbers outputs_;
};

struct KeyRuns {
  std::vector<int64_t> edges;  // From the band's beginning to its end.
  Numbers factors;             // Of the runs between them.
  double misfit = 0;

  KeyRange Run(size_t index) const { return {edges[index], edges[index + 1]}; }
};

// The fewest runs that give the kernel's row, or a few that come nearest.
KeyRuns FitRuns(const Row& row, const RunSums& sums);

}  // namespace lastbit::symptoms
