#include "verify/ops/attention/cpu_judge.h"

#include <atomic>
#include <cmath>

#include "numerics/convert.h"
#include "verify/ops/attention/budget/row_size.h"
#include "verify/ops/attention/budget/trend_budget.h"

namespace lastbit {
namespace {

// A kernel's outputs for one tile, and those less the reference. Both are laid out [lane][channel].
struct ReadOutputs {
  std::vector<float> stored;
  std::vector<double> errors;

  ReadOutputs(const TileBudget& budget, const StoredOutputs& outputs, const OutputRules& rules) {
    const RowTile& tile = budget.Oracle().Tile();
    const size_t width = budget.Sums().width;
    stored.resize(tile.size * width);
    errors.reserve(stored.size());
    for (int lane = 0; lane < tile.size; ++lane) {
      const std::span<float> out = std::span(stored).subspan(lane * width, width);
      outputs.out.ReadElements(tile.rows[lane], out);
      const TileRow row = budget.Row(lane);
      for (size_t channel = 0; channel < width; ++channel) {
        const double reference = row.Out(channel);
        errors.push_back(JudgedOutput(rules, budget.Types(), out[channel], reference) - reference);
      }
    }
  }
};

class TileTests {
 public:
  TileTests(const AttentionProblem& problem, const RowTile& tile, const StoredOutputs& outputs,
            const Standard& standard, int threads)
      : problem_(problem),
        tile_(tile),
        outputs_(outputs),
        standard_(standard),
        rules_(OutputRulesOf(problem, outputs, standard.contract)),
        budget_(problem, tile, standard.contract, standard.form, standard.tier, threads),
        elements_(budget_.Elements()),
        read_(budget_, outputs, rules_) {}

  // Sets the tile's rows of `all` and `fits`, and returns its own tallies.
  Judgement Run(JudgedRows& all, std::span<TrendFits> fits) {
    for (int lane = 0; lane < tile_.size; ++lane) {
      const int64_t index = tile_.rows[lane];
      const TileRow row = RowOf(lane);
      const OutputCheck outputs = CheckOutputs(row, rules_, row.LargestOutput());
      Record(Check::kOutput, lane, outputs.check,
             [&] { return budget_.Allowance(lane, outputs.check.channel); });
      if (rules_.has_lse) {
        Record(Check::kLse, lane, CheckLse(row, rules_, outputs_.lse[index]),
               [&] { return budget_.LseAllowance(lane, rules_.lse_format); });
      }
      const RowTrends trends = fits.empty() ? RowTrends() : FitTrends(row);
      if (!fits.empty()) fits[index] = trends.fits;
      all.rows[index] = JudgedRow::Of(outputs, trends);
      judgement_.nan_empty_rows += outputs.excused ? 1 : 0;
      judgement_.weighted_rows += row.Factors().exact ? 0 : 1;
    }
    if (standard_.tier == Tier::kTight) CheckSizes();
    for (int lane = 0; lane < tile_.size; ++lane)
      all.judgement.row_ratios[tile_.rows[lane]] = RowRatio(ratios_[lane]);
    return judgement_;
  }

 private:
  TileRow RowOf(int lane) const {
    return budget_.Row(lane, {read_.errors, elements_, read_.stored});
  }

  template <typename TermsOfWorst>
  void Record(Check check, int lane, const RowCheck& found, const TermsOfWorst& terms) {
    Tally& tally = judgement_[check];
    tally.failed += found.failed;
    ratios_[lane] = std::max(ratios_[lane], found.ratio);
    if (found.ratio <= tally.worst.ratio) return;
    tally.worst = ComparisonOf(found, tile_.rows[lane], budget_.IsEmpty(lane), terms());
  }

  // The test needs a measured budget. Unless that is at hand, only a noisy row is worth one.
  void CheckSizes() {
    if (budget_.Sums().method == BudgetMethod::kMeasured) return RecordSizes(budget_, elements_);
    for (int lane = 0; lane < tile_.size; ++lane) {
      if (ratios_[lane] > 1 || !IsNoisy(RowOf(lane), tile_.length)) continue;
      const TileBudget measured(problem_, tile_, standard_.contract, standard_.form,
                                BudgetMethod::kMeasured, budget_.Oracle().Threads());
      return RecordSizes(measured, measured.Elements());
    }
  }

  void RecordSizes(const TileBudget& measured, std::span<const Element> elements) {
    const PerLane<SizeTest> tests = TestSizes(measured, {read_.errors, elements});
    for (int lane = 0; lane < tile_.size; ++lane) {
      Record(Check::kRowSize, lane, CheckSize(tests[lane]), [] { return Terms(); });
    }
  }

  const AttentionProblem& problem_;
  const RowTile& tile_;
  const StoredOutputs& outputs_;
  const Standard& standard_;
  const OutputRules rules_;
  const TileBudget budget_;
  const std::vector<Element> elements_;
  const ReadOutputs read_;
  PerLane<double> ratios_ = {};
  Judgement judgement_;
};

PoolFits SumPools(const AttentionProblem& problem, std::span<const RowTile> tiles,
                  std::span<const TrendFits> rows) {
  PoolFits pools;
  pools.requests.resize(problem.requests.size());
  pools.heads.resize(problem.heads);
  for (const RowTile& tile : tiles) {
    for (const int64_t row : std::span(tile.rows).first(tile.size)) {
      for (TrendFits* pool :
           {&pools.requests[tile.request], &pools.heads[row % problem.heads], &pools.whole})
        AddFits(rows[row], *pool);
    }
  }
  return pools;
}

class CpuJudge final : public TileJudge {
 public:
  using TileJudge::TileJudge;

  JudgeKind Kind() const override { return JudgeKind::kCpu; }

  bool IsFinite(std::span<const RowTile> tiles, const Standard& standard,
                int threads) const override {
    const AttentionProblem& problem = Problem();
    std::atomic<bool> finite = true;
    ForEachTask(TileCosts(problem, tiles), {threads}, [&](int64_t i, int own_threads) {
      ParallelFor(ChunkCount(tiles[i]), own_threads, [&](int64_t chunk) {
        std::vector<float> key(problem.qk_width);
        std::vector<float> value(problem.value_width);
        const int64_t end = std::min((chunk + 1) * kChunkKeys, tiles[i].length);
        for (int64_t position = chunk * kChunkKeys; position < end && finite; ++position) {
          const int64_t row = KeyRow(problem, tiles[i], position);
          if (row == kNoKey) continue;
          PrefetchAhead(problem, tiles[i], problem.keys, position);
          problem.keys.ReadOperands(row, standard.form, problem.query_format, key);
          problem.values.ReadOperands(row, standard.form, problem.query_format, value);
          if (std::isinf(LargestMagnitude(key)) || std::isinf(LargestMagnitude(value)))
            finite = false;
        }
      });
    });
    return finite;
  }

  JudgedRows JudgeRows(std::span<const RowTile> tiles, const Standard& standard,
                       const Execution& execution) const override {
    JudgedRows all;
    Judgement& total = all.judgement;
    total.row_ratios.resize(Problem().Rows());
    all.rows.resize(Problem().Rows());
    std::vector<TrendFits> fits(TestsPools(Problem(), standard) ? Problem().Rows() : 0);
    std::vector<Judgement> parts(tiles.size());
    ForEachTask(TileCosts(Problem(), tiles), execution, [&](int64_t i, int threads) {
      parts[i] = TileTests(Problem(), tiles[i], Outputs(), standard, threads).Run(all, fits);
    });
    for (const Judgement& part : parts) {
      total.weighted_rows += part.weighted_rows;
      total.nan_empty_rows += part.nan_empty_rows;
      for (size_t check = 0; check < kChecks; ++check)
        total.tallies[check].Add(part.tallies[check]);
    }
    if (!fits.empty()) all.fits = SumPools(Problem(), tiles, fits);
    return all;
  }

  void MeasureTrends(std::span<const WantedRows> tiles, const Standard& standard, int threads,
                     const TrendVisitor& visit) const override {
    // Tiles are measured this many at a time, so that memory is bounded.
    constexpr size_t kTilesInWave = 64;
    const OutputRules rules = OutputRulesOf(Problem(), Outputs(), standard.contract);
    for (; !tiles.empty(); tiles = tiles.subspan(std::min(kTilesInWave, tiles.size()))) {
      std::vector<RowTile> wave;
      for (const WantedRows& wanted : tiles.first(std::min(kTilesInWave, tiles.size())))
        wave.push_back(*wanted.tile);
      std::vector<std::vector<RowTrendBudgets>> budgets(wave.size());
      ForEachTask(TileCosts(Problem(), wave), {threads}, [&](int64_t i, int own_threads) {
        const TileBudget budget(Problem(), wave[i], standard.contract, standard.form,
                                BudgetMethod::kMeasured, own_threads);
        budgets[i] = TrendBudgetsOf(budget, ReadOutputs(budget, Outputs(), rules).errors);
      });
      for (size_t i = 0; i < wave.size(); ++i) {
        for (int lane = 0; lane < wave[i].size; ++lane) {
          if (tiles[i].Has(lane)) visit(wave[i], lane, budgets[i][lane]);
        }
      }
    }
  }
};

}  // namespace

std::unique_ptr<TileJudge> MakeCpuJudge(const AttentionProblem& problem,
                                        const StoredOutputs& outputs) {
  return std::make_unique<CpuJudge>(problem, outputs);
}

}  // namespace lastbit
