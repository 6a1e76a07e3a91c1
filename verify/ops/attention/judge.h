// Holds a kernel's outputs to the budget, under one form of dequantisation.
#pragma once

#include <functional>
#include <memory>

#include "support/parallel.h"
#include "verify/engine/row_tally.h"
#include "verify/ops/attention/budget/formulas/element_tests.h"
#include "verify/ops/attention/budget/formulas/trend_budget.h"
#include "verify/ops/attention/budget/tile_budget.h"

namespace lastbit {

enum class Check { kOutput, kLse, kRowSize, kGain, kScale };
inline constexpr size_t kChecks = 5;

// Rows whose errors are added up.
struct Pool {
  enum class Kind { kRow, kRequest, kHead, kCase };
  Kind kind = Kind::kRow;
  int64_t index = 0;

  auto operator<=>(const Pool&) const = default;
};

// One value beside its allowance. For the size of a row it is a projection, and for the gain and
// the scale a factor.
struct Comparison {
  double ratio = -1;  // Negative if nothing was compared.
  int64_t row = 0;
  int channel = 0;
  bool empty_row = false;
  double kernel = 0;
  double reference = 0;
  double allowance = 0;
  Terms terms;
  Pool pool = {};
};

inline Comparison ComparisonOf(const RowCheck& check, int64_t row, bool empty_row,
                               const Terms& terms) {
  return {check.ratio,     row,  check.channel, empty_row, check.kernel, check.reference,
          check.allowance, terms};
}

struct Tally {
  int64_t failed = 0;
  Comparison worst;

  void Add(const Tally& other) {
    failed += other.failed;
    if (other.worst.ratio > worst.ratio) worst = other.worst;
  }
};

struct Judgement {
  std::array<Tally, kChecks> tallies;
  int64_t weighted_rows = 0;   // Whose keys have any weight.
  RowTally rows;               // By request. A row is live unless its reference rounds to zeros.
  TrendFits trends;            // Over all rows, at the tight tier.
  int64_t nan_empty_rows = 0;  // Excused by the contract.
  int64_t ranged_rows = 0;     // Blind ones, which the CPU held to their ranges.
  std::vector<float> row_ratios;

  const Tally& operator[](Check check) const { return tallies[static_cast<size_t>(check)]; }
  Tally& operator[](Check check) { return tallies[static_cast<size_t>(check)]; }
  double WorstRatio() const;
  bool Failed() const { return WorstRatio() > 1; }
  // Rows that have keys, and yet a reference of zeros, cannot show that the keys were weighed
  // rightly.
  bool ShowsNothing() const { return weighted_rows > 0 && rows.live == 0; }
  bool Blind() const { return !rows.blind_parts.empty() || ShowsNothing(); }
};

struct Standard {
  const Contract& contract;
  Dequantization form;
  Tier tier;
};

// An fp8 output shows only the errors that carry a result over to the next code. Those may all have
// one sign, so they are not pooled.
inline bool TestsPools(const AttentionProblem& problem, const Standard& standard) {
  return standard.tier == Tier::kTight && !problem.fp8_out;
}

OutputRules OutputRulesOf(const AttentionProblem& problem, const StoredOutputs& outputs,
                          const Contract& contract);

// Empty unless pools are tested.
struct PoolFits {
  std::vector<TrendFits> requests;
  std::vector<TrendFits> heads;
  TrendFits whole;
};

// After the tests of each row's elements and size.
struct JudgedRows {
  Judgement judgement;
  std::vector<JudgedRow> rows;
  PoolFits fits;
};

struct WantedRows {
  const RowTile* tile;
  uint32_t lanes;  // A bit for each.

  bool Has(int lane) const { return (lanes >> lane & 1) != 0; }
};

// Does the work on tiles, on the CPU or on a GPU. What follows from it is decided in one place.
class TileJudge {
 public:
  using TrendVisitor = std::function<void(const RowTile&, int lane, const RowTrendBudgets&)>;

  TileJudge(const AttentionProblem& problem, const StoredOutputs& outputs)
      : problem_(problem), outputs_(outputs) {}
  virtual ~TileJudge() = default;

  const AttentionProblem& Problem() const { return problem_; }
  const StoredOutputs& Outputs() const { return outputs_; }
  virtual JudgeKind Kind() const = 0;

  // Whether every key and value in use is, once dequantised.
  virtual bool IsFinite(std::span<const RowTile> tiles, const Standard& standard,
                        int threads) const = 0;
  virtual JudgedRows JudgeRows(std::span<const RowTile> tiles, const Standard& standard,
                               const Execution& execution) const = 0;
  // Visits the wanted rows in order.
  virtual void MeasureTrends(std::span<const WantedRows> tiles, const Standard& standard,
                             int threads, const TrendVisitor& visit) const = 0;

 private:
  const AttentionProblem& problem_;
  const StoredOutputs& outputs_;
};

// The arguments must outlive it. Without a GPU it is the CPU's.
std::unique_ptr<TileJudge> MakeJudge(const AttentionProblem& problem, const StoredOutputs& outputs,
                                     const Gpu* gpu);

Judgement Judge(const TileJudge& judge, std::span<const RowTile> tiles, const Standard& standard,
                const Execution& execution);

// Null if every row is in host memory.
const Gpu* GpuHolding(const AttentionProblem& problem, const StoredOutputs& outputs);
// Refuses otherwise. Whoever gave tensors on a GPU may then try again with copies.
void RequireOnHost(const AttentionProblem& problem, const StoredOutputs& outputs);

}  // namespace lastbit
