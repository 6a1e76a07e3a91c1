#include "verify/attention/budget/key_errors.h"

#include <cfloat>
#include <cmath>

namespace lastbit {
namespace {

// Two rounded constants (sm_scale and log2 e), a product with each of those and of the query and
// cache scales, and the rounding of q * k where no FMA is used.
constexpr double kScaleError = 7 * kU32;

// A difference of scores rounds once, and twice more on its way to base 2.
constexpr double kDifferenceError = 3 * kU32;

}  // namespace

void KeyTotals::Add(const KeyTotals& other) {
  for (int lane = 0; lane < kTileRows; ++lane) {
    weight[lane] += other.weight[lane];
    shift[lane] += other.shift[lane];
    underflow[lane] += other.underflow[lane];
    exponent_error[lane] += other.exponent_error[lane];
    score_error[lane] += other.score_error[lane];
  }
}

// For a position that the row sees. No partial sum exceeds (sum |q||k| + |q.k|) / 2.
inline double KeyErrors::AccumulationError(size_t index, int lane) const {
  const Array<float>& flushable = oracle_.FlushableMagnitudes();
  return half_sum_error_[lane] *
             (oracle_.ScoreMagnitudes()[index] + std::fabs(oracle_.Scores()[index])) +
         fixed_score_error_[lane] + (flushable.empty() ? 0 : flushable[index]);
}

KeyErrors::KeyErrors(const TileOracle& oracle, const Contract& contract, const Precision& precision)
    : oracle_(oracle) {
  const AttentionProblem& problem = oracle.Problem();
  const RowTile& tile = oracle.Tile();
  const double key = oracle.LargestKey();
  const double key_normal = precision.cache_normal + precision.cache_subnormal_lift * key;
  for (int lane = 0; lane < tile.size; ++lane) {
    const RowArithmetic& row = arithmetic_[lane] =
        ArithmeticOf(contract, precision, problem, problem.requests[tile.request],
                     tile.visible[lane], oracle.NonzeroQueryElements(lane));
    const double query = oracle.LargestQuery(lane);
    // A subnormal operand aligns its block as if it were the smallest normal one.
    const double lift =
        (query + precision.query_normal) * key_normal + precision.query_normal * key;
    const double fp32_underflow = problem.qk_width * double{FLT_MIN} * (2 + query + key);
    half_sum_error_[lane] = row.score_sum / 2;
    fixed_score_error_[lane] =
        std::fabs(problem.sm_scale) * (row.score_sum * lift + fp32_underflow);
    per_magnitude_[lane] = row.maximum_roundings * kU32 + LseFormationError(1, 0);
    fixed_exponent_error_[lane] = row.exponentials + LseFormationError(0, row.log_range) +
                                  (per_magnitude_[lane] + kDifferenceError) * row.log_range;
  }

  PerLane<double> top;
  top.fill(-DBL_MAX);
  const Array<double>& scores = oracle.Scores();
  for (size_t first = 0; first < scores.size(); first += kTileRows) {
    for (int lane = 0; lane < kTileRows; ++lane) {
      const size_t i = first + lane;
      // An unseen position gives NaN here, which std::max passes over.
      top[lane] = std::max(top[lane], scores[i] + AccumulationError(i, lane) +
                                          kScaleError * oracle.ScoreMagnitudes()[i]);
    }
  }
  for (int lane = 0; lane < tile.size; ++lane) {
    if (oracle.IsEmpty(lane)) continue;
    // A kernel whose LSE includes the sink may treat it as one more score.
    const bool sink_is_score = problem.lse_sink == LseSink::kIncluded;
    top_[lane] = std::max(top[lane], sink_is_score ? EffectiveSink(oracle, lane) : -DBL_MAX);
    const double weight = top_weight_[lane] = std::exp(top_[lane] - oracle.KeyLse(lane));
    const double sum =
        1 + (sink_is_score ? std::exp(EffectiveSink(oracle, lane) - oracle.KeyLse(lane)) : 0);
    subnormal_below_[lane] =
        std::max(precision.weight_normal * weight, precision.normalized_normal * sum);
    subnormal_loss_[lane] =
        std::max(precision.weight_lost * weight, precision.normalized_lost * sum);
  }
}

void KeyErrors::Evaluate(int64_t first, int count, KeyBlock& block, KeyTotals& totals) const {
  oracle_.Weights(first, count, block.weights);
  const size_t offset = first * kTileRows;
  const double* scores = &oracle_.Scores()[offset];
  const float* magnitudes = &oracle_.ScoreMagnitudes()[offset];
  KeyTotals sums;
  for (int key = 0; key < count; ++key) {
    const int base = key * kTileRows;
    PerLane<double> epsilon;
    PerLane<double> shift;
    double largest_epsilon = 0;
    for (int lane = 0; lane < kTileRows; ++lane) {
      const double score = scores[base + lane];
      const double weight = block.weights[base + lane];
      const double accumulation = AccumulationError(offset + base + lane, lane);
      const double delta = accumulation + kScaleError * magnitudes[base + lane];
      const double size = std::max(std::fabs(score) + delta, std::fabs(top_[lane]));
      const double error = delta + per_magnitude_[lane] * size + fixed_exponent_error_[lane] +
                           kDifferenceError * (top_[lane] - score + delta);
      const bool seen = score > -INFINITY;
      epsilon[lane] = seen ? error : 0;
      // e^x - 1 <= x + x^2 for x <= 1.
      shift[lane] = weight * epsilon[lane] * (1 + epsilon[lane]);
      sums.exponent_error[lane] += weight * epsilon[lane];
      sums.score_error[lane] += weight * (seen ? accumulation : 0);
    }
    for (const double error : epsilon) largest_epsilon = std::max(largest_epsilon, error);
    for (int lane = 0; largest_epsilon > 1 && lane < kTileRows; ++lane) {
      if (epsilon[lane] <= 1) continue;
      shift[lane] = std::exp(scores[base + lane] - oracle_.KeyLse(lane) + epsilon[lane]);
    }
    for (int lane = 0; lane < kTileRows; ++lane) {
      const double weight = block.weights[base + lane];
      const double highest = weight + shift[lane];
      const double growth = 1 + epsilon[lane] * (1 + epsilon[lane]);
      const bool subnormal = weight - shift[lane] < subnormal_below_[lane] * growth;
      const double lost = std::min(highest, subnormal_loss_[lane] * growth);
      const double underflow = epsilon[lane] > 1 ? highest : (subnormal ? lost : 0);
      sums.weight[lane] += weight;
      sums.shift[lane] += shift[lane];
      sums.underflow[lane] += underflow;
      const bool counts = highest >= kNegligibleWeight;
      block.shift[base + lane] = static_cast<float>(counts ? shift[lane] : 0);
      block.underflow[base + lane] = static_cast<float>(counts ? underflow : 0);
    }
  }
  totals.Add(sums);
}

}  // namespace lastbit
