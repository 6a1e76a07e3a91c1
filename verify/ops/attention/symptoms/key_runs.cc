#include "verify/ops/attention/symptoms/key_runs.h"

#include "verify/ops/least_squares.h"

namespace lastbit::symptoms {
namespace {

constexpr size_t kMostEdges = 14;
constexpr double kGoodFit = 0.8;

class RunFitter {
 public:
  RunFitter(const Row& row, const RunSums& sums)
      : row_(row), sums_(sums), columns_(row.out.size()) {
    for (size_t column = 0; column < columns_; ++column) {
      unit_.push_back(std::sqrt(row.precision[column]));
      target_.push_back(row.out[column] * unit_.back());
    }
  }

  // Greedy: each step cuts out the keys that the error follows most, and then moves every edge to
  // where it fits best.
  KeyRuns Fit() {
    KeyRuns runs = Solve({row_.band.begin, row_.band.end});
    // With about as many runs as keys or channels, anything would fit.
    const size_t most =
        std::min<int64_t>({kMostEdges, row_.seen / 3 + 2, row_.lit_columns / 3 + 2});
    while (runs.misfit > kGoodFit && runs.edges.size() < most) {
      KeyRuns next = Solve(WithBestCut(runs));
      for (int round = 0; round < 2; ++round) next = Solve(WithEdgesMoved(next));
      if (!(next.misfit < 0.97 * runs.misfit)) break;
      runs = std::move(next);
    }
    for (size_t i = runs.edges.size() - 2; i > 0 && runs.edges.size() > 2; --i) {
      std::vector<int64_t> fewer = runs.edges;
      fewer.erase(fewer.begin() + static_cast<ptrdiff_t>(i));
      if (KeyRuns simpler = Solve(fewer); simpler.misfit <= std::max(1.1 * runs.misfit, kGoodFit))
        runs = std::move(simpler);
    }
    return runs;
  }

 private:
  // Also sets the residual.
  KeyRuns Solve(std::vector<int64_t> edges) {
    std::ranges::sort(edges);
    edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
    KeyRuns runs = {std::move(edges), {}};
    std::vector<Numbers> parts;
    for (size_t i = 0; i + 1 < runs.edges.size(); ++i) {
      Numbers& part = parts.emplace_back(columns_);
      sums_.AddOutput(runs.Run(i), 1, part);
      for (size_t column = 0; column < columns_; ++column) part[column] *= unit_[column];
    }
    LinearFit fit = LeastSquares(parts, target_);
    runs.factors = std::move(fit.factors);
    residual_ = std::move(fit.residual);
    for (const double left : residual_) runs.misfit += left * left;
    runs.misfit = std::sqrt(runs.misfit);
    return runs;
  }

  // Products of a piece of the row with the residual, with itself, and with a run.
  std::array<double, 3> ProductsOf(KeyRange piece, KeyRange run) const {
    const double* from = sums_.OutputBefore(piece.begin);
    const double* to = sums_.OutputBefore(piece.end);
    const double* run_from = sums_.OutputBefore(run.begin);
    const double* run_to = sums_.OutputBefore(run.end);
    std::array<double, 3> products = {};
    for (size_t column = 0; column < columns_; ++column) {
      const double own = (to[column] - from[column]) * unit_[column];
      products[0] += own * residual_[column];
      products[1] += own * own;
      products[2] += own * (run_to[column] - run_from[column]) * unit_[column];
    }
    return products;
  }

  std::vector<int64_t> WithBestCut(const KeyRuns& runs) const {
    KeyRange best = runs.Run(0);
    double most = 0;
    for (size_t i = 0; i < runs.factors.size(); ++i) {
      const KeyRange run = runs.Run(i);
      const double whole = ProductsOf(run, run)[1];
      const auto consider = [&](KeyRange piece, double share) {
        const auto [along, size, shared] = ProductsOf(piece, run);
        const double apart = size - shared * shared / whole;
        const double gain = apart > 1e-9 * size ? share * along * along / apart : 0;
        if (gain > most) best = piece;
        most = std::max(most, gain);
      };
      for (int64_t key = run.begin; key < run.end; ++key) {
        consider({run.begin, key}, 1);
        // A piece in the middle costs two edges.
        for (int64_t size = 1; key % size == 0 && key + size <= run.end; size *= size == 1 ? 16 : 2)
          consider({key, key + size}, 0.9);
      }
    }
    std::vector<int64_t> edges = runs.edges;
    edges.insert(edges.end(), {best.begin, best.end});
    return edges;
  }

  std::vector<int64_t> WithEdgesMoved(const KeyRuns& runs) const {
    std::vector<int64_t> edges = runs.edges;
    for (size_t i = 1; i + 1 < edges.size(); ++i) {
      const double step = runs.factors[i - 1] - runs.factors[i];
      double most = 0;
      for (int64_t key = edges[i - 1] + 1; key < edges[i + 1]; ++key) {
        const auto [along, size, unused] = ProductsOf({runs.edges[i], key}, {});
        const double gain = 2 * step * along - step * step * size;
        if (gain > most) edges[i] = key;
        most = std::max(most, gain);
      }
    }
    return edges;
  }

  const Row& row_;
  const RunSums& sums_;
  size_t columns_;
  Numbers unit_;  // Makes each column's rounding the same size.
  Numbers target_;
  Numbers residual_;
};

}  // namespace

RunSums::RunSums(const Row& row)
    : band_(row.band),
      columns_(row.out.size()),
      weights_(1),
      outputs_((band_.Size() + 1) * columns_) {
  for (int64_t key = band_.begin; key < band_.end; ++key) {
    const double weight = row.weights[key];
    const float* value = row.list->Value(key);
    double* before = &outputs_[Place(key) * columns_];
    for (size_t column = 0; column < columns_; ++column)
      before[columns_ + column] = before[column] + weight * value[column];
    weights_.push_back(weights_.back() + weight);
  }
}

void RunSums::AddOutput(KeyRange run, double factor, Numbers& sum) const {
  const double* from = OutputBefore(run.begin);
  const double* to = OutputBefore(run.end);
  for (size_t column = 0; column < columns_; ++column)
    sum[column] += factor * (to[column] - from[column]);
}

KeyRuns FitRuns(const Row& row, const RunSums& sums) { return RunFitter(row, sums).Fit(); }

}  // namespace lastbit::symptoms
