#include "verify/ops/attention/blind_rows.h"

#include <algorithm>

#include "verify/ops/attention/budget/mean_range.h"

namespace lastbit {
namespace {

struct RangeTallies {
  Tally outputs;
  Tally gains;
};

// Returns the ratio. Only a failure is recorded, since most rows are never tested.
double RecordBracket(const Bracket& bracket, int64_t row, int channel, Tally& tally) {
  const double ratio = Ratio(bracket.kernel - bracket.reference, bracket.Allowance());
  if (ratio <= 1) return 0;
  Terms unbounded;
  unbounded[Term::kScores] = INFINITY;
  tally.Add({1,
             {ratio, row, channel, false, bracket.kernel, bracket.reference, bracket.Allowance(),
              unbounded, Pool{Pool::Kind::kRow, row}}});
  return ratio;
}

}  // namespace

void JudgeBlindRows(const AttentionProblem& problem, std::span<const RowTile> tiles,
                    const StoredOutputs& outputs, const Standard& standard, int threads,
                    std::span<JudgedRow> rows, Judgement& judgement) {
  judgement.ranged_rows =
      std::ranges::count_if(rows, [](const JudgedRow& row) { return row.live && !row.sees_zeros; });
  if (judgement.ranged_rows == 0) return;
  RequireOnHost(problem, outputs);
  std::vector<RangeTallies> tallies(tiles.size());
  ParallelFor(std::ssize(tiles), threads, [&](int64_t i) {
    std::optional<TileBudget> budget;
    std::vector<float> exponents;
    for (int lane = 0; lane < tiles[i].size; ++lane) {
      const int64_t row = tiles[i].rows[lane];
      if (!rows[row].live || rows[row].sees_zeros) continue;
      if (!budget) {
        budget.emplace(problem, tiles[i], standard.contract, standard.form, standard.tier, 1);
        exponents = ExponentErrorsOf(*budget);
      }
      std::vector<float> out(problem.value_width);
      outputs.out.ReadElements(row, out);
      const MeanRange range = MeanRangeOf(*budget, exponents, standard.form, lane, out);
      rows[row].sees_zeros = range.decides;
      double worst = RecordBracket(range.gain, row, 0, tallies[i].gains);
      for (int channel = 0; channel < std::ssize(range.channels); ++channel) {
        worst = std::max(worst,
                         RecordBracket(range.channels[channel], row, channel, tallies[i].outputs));
      }
      judgement.row_ratios[row] = std::max(judgement.row_ratios[row], RowRatio(worst));
    }
  });
  for (const auto& [elements, gains] : tallies) {
    judgement[Check::kOutput].Add(elements);
    judgement[Check::kGain].Add(gains);
  }
}

}  // namespace lastbit
