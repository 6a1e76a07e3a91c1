#include "verify/ops/attention/pools.h"

#include <map>

#include "verify/engine/result.h"

namespace lastbit {
namespace {

using Leans = std::array<bool, kTrends>;

bool NeedsMeasuringAlone(const JudgedRow& row) {
  return row.gain_leans || row.scale_leans || (!row.sees_zeros && row.live && row.zeros_lean);
}

class PoolJudge {
 public:
  PoolJudge(const AttentionProblem& problem, std::span<const RowTile> tiles, JudgedRows& judged)
      : problem_(problem), tiles_(tiles), rows_(judged.rows), judgement_(judged.judgement) {
    const auto add = [&](Pool::Kind kind, std::span<const TrendFits> pools) {
      for (int64_t i = 0; i < std::ssize(pools); ++i) {
        const Leans leans = {pools[i][0].Leans(), pools[i][1].Leans()};
        if (leans != Leans()) leaning_[{kind, i}].leans = leans;
      }
    };
    add(Pool::Kind::kRequest, judged.fits.requests);
    add(Pool::Kind::kHead, judged.fits.heads);
    add(Pool::Kind::kCase, {&judged.fits.whole, 1});
  }

  void Run(const TileJudge& judge, const Standard& standard, int threads) {
    if (leaning_.empty() && std::ranges::none_of(rows_, NeedsMeasuringAlone)) return;
    std::vector<WantedRows> wanted;
    for (const RowTile& tile : tiles_) {
      uint32_t lanes = 0;
      for (int lane = 0; lane < tile.size; ++lane)
        lanes |= NeedsMeasuring(tile, lane) ? 1U << lane : 0;
      if (lanes != 0) wanted.push_back({&tile, lanes});
    }
    if (wanted.empty()) return;
    judge.MeasureTrends(wanted, standard, threads,
                        [&](const RowTile& tile, int lane, const RowTrendBudgets& budgets) {
                          AddRow(tile, lane, budgets);
                        });
    if (!leaning_.empty()) JudgeLargerPools();
  }

 private:
  struct Leaning {
    Leans leans = {};
    RowTrendBudgets budgets;
    double ratio = 0;
  };

  std::array<Pool, 3> PoolsOf(const RowTile& tile, int lane) const {
    return {{{Pool::Kind::kRequest, tile.request},
             {Pool::Kind::kHead, tile.rows[lane] % problem_.heads},
             {Pool::Kind::kCase, 0}}};
  }

  bool NeedsMeasuring(const RowTile& tile, int lane) const {
    const JudgedRow& row = rows_[tile.rows[lane]];
    if (!row.pooled) return false;
    if (NeedsMeasuringAlone(row)) return true;
    return !leaning_.empty() && std::ranges::any_of(PoolsOf(tile, lane), [&](const Pool& pool) {
      return leaning_.contains(pool);
    });
  }

  // Returns the larger ratio. Only a failure is recorded, since most pools are never measured.
  double Test(const Pool& pool, const Leans& leans, const RowTrendBudgets& budgets) {
    double worst = 0;
    for (int i = 0; i < kTrends; ++i) {
      if (!leans[i]) continue;
      const TrendBudget& fit = budgets[i];
      const double allowance = fit.Allowance(fit.error);
      const double ratio = Ratio(fit.error, allowance);
      worst = std::max(worst, ratio);
      if (ratio <= 1) continue;
      Tally& tally =
          judgement_[static_cast<Trend>(i) == Trend::kGain ? Check::kGain : Check::kScale];
      ++tally.failed;
      if (ratio <= tally.worst.ratio) continue;
      tally.worst = {.ratio = ratio,
                     .kernel = 1 + fit.error / fit.signal,
                     .reference = 1,
                     .allowance = allowance / fit.signal,
                     .terms = {},
                     .pool = pool};
    }
    return worst;
  }

  void Mark(int64_t row, double ratio) {
    if (ratio > 1)
      judgement_.row_ratios[row] = std::max(judgement_.row_ratios[row], RowRatio(ratio));
  }

  void AddRow(const RowTile& tile, int lane, const RowTrendBudgets& budgets) {
    const int64_t index = tile.rows[lane];
    JudgedRow& row = rows_[index];

    Mark(index, Test({Pool::Kind::kRow, index}, {row.gain_leans, row.scale_leans}, budgets));
    row.sees_zeros |= row.zeros_lean && budgets.front().signal > budgets.front().Allowance(-1);
    for (const Pool& pool : PoolsOf(tile, lane)) {
      const auto found = leaning_.find(pool);
      if (found == leaning_.end()) continue;
      for (int i = 0; i < kTrends; ++i) found->second.budgets[i].Add(budgets[i]);
    }
  }

  // One wrong request also moves every head and the case, so only the kind of pool that fails worst
  // has its rows marked.
  void JudgeLargerPools() {
    Pool::Kind kind = Pool::Kind::kRow;
    double worst = std::max(judgement_.WorstRatio(), 1.0);
    for (auto& [pool, own] : leaning_) {
      own.ratio = Test(pool, own.leans, own.budgets);
      if (own.ratio > worst) kind = pool.kind;
      worst = std::max(worst, own.ratio);
    }
    for (const RowTile& tile : tiles_) {
      for (int lane = 0; lane < tile.size; ++lane) {
        if (!rows_[tile.rows[lane]].pooled) continue;
        for (const Pool& pool : PoolsOf(tile, lane)) {
          if (pool.kind == kind && leaning_.contains(pool))
            Mark(tile.rows[lane], leaning_.at(pool).ratio);
        }
      }
    }
  }

  const AttentionProblem& problem_;
  std::span<const RowTile> tiles_;
  std::span<JudgedRow> rows_;
  Judgement& judgement_;
  std::map<Pool, Leaning> leaning_;
};

}  // namespace

void JudgePools(const TileJudge& judge, std::span<const RowTile> tiles, const Standard& standard,
                int threads, JudgedRows& judged) {
  PoolJudge(judge.Problem(), tiles, judged).Run(judge, standard, threads);
}

}  // namespace lastbit
