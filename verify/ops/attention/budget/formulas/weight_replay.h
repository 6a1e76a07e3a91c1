// What rounding a row's own weights does along two directions, found by rounding them against many
// maxima. Ties, ramps and rows that repeat then show by themselves. All start out as zeros.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <numbers>

#include "verify/ops/attention/budget/formulas/precision.h"
#include "verify/ops/attention/budget/formulas/team.h"
#include "verify/ops/attention/budget/formulas/terms.h"

namespace lastbit {

// Each of two directions is replayed for two kinds of denominator: one that sums the weights before
// they are rounded, and one that sums them after.
inline constexpr int kDenominators = 2;
inline constexpr int kReplays = 2 * kDenominators;

// Over a block of keys, laid out [replay][key][kLanes].
template <int kLanes>
using KeyArrays = std::array<std::array<float, size_t{kBlockKeys} * kLanes>, kReplays>;

// Normal weights. A weight is rounded after it is divided by one of four things: the row's sum, a
// constant, the top weight, or something that moves with the key before. Each is tried at kPhases
// places in a binade, since the kernel's own is not known.
inline constexpr int kDivisors = 4;
inline constexpr int kPhases = 16;
using ReplayResults = std::array<double, size_t{kDivisors} * kPhases>;

// A factor in [1, 2). The roots of primes are in no simple ratio, so no grid fits two of them.
inline float PhaseFactor(int phase) {
  constexpr std::array<double, kPhases> kPrimes = {2,  3,  5,  7,  11, 13, 17, 19,
                                                   23, 29, 31, 37, 41, 43, 47, 53};
  const double root = std::sqrt(kPrimes[phase]);
  return static_cast<float>(1 + (root - std::floor(root)));
}

// The largest deviation over the phases of any divisor. Results of several rows may be added.
inline double DeviationOverPhases(const ReplayResults& results) {
  double largest = 0;
  for (size_t first = 0; first < results.size(); first += kPhases) {
    double mean = 0;
    for (int i = 0; i < kPhases; ++i) mean += results[first + i] / kPhases;
    double squares = 0;
    for (int i = 0; i < kPhases; ++i)
      squares += (results[first + i] - mean) * (results[first + i] - mean);
    largest = std::max(largest, squares / (kPhases - 1));
  }
  return std::sqrt(largest);
}

template <int kLanes>
class RoundingReplay {
 public:
  // Wider weights are replayed as fp16, whose ties include theirs.
  void SetFormat(const Format& weights) { fraction_bits_ = std::min(weights.fraction_bits, 10); }

  // For a row with keys.
  void SetRow(int lane, double key_lse, double largest_weight) {
    const double binades = key_lse * std::numbers::log2e;
    factors_[0][lane] = factors_[kByPrevious][lane] = 1;
    factors_[1][lane] = static_cast<float>(std::exp2(binades - std::floor(binades)));
    factors_[kByTop][lane] = static_cast<float>(1 / largest_weight);
  }

  // `before` is the last weight before this one that is not zero, or 1. `counted` gets 1 over the
  // significand, or 0 for a weight that is not rounded.
  void Divide(int divisor, int lane, float weight, float before, float& significand,
              float& counted) const {
    // Against the top weight, the top weight is exact, or else WeightBias has its error.
    const float exact_from = divisor == kByTop ? 1 - 0x1p-20F : INFINITY;
    const float quotient = weight * factors_[divisor][lane] / (divisor == kByPrevious ? before : 1);
    significand =
        std::bit_cast<float>((std::bit_cast<uint32_t>(quotient) & 0x007FFFFFU) | 0x3F800000U);
    const float inverse = 1 / significand;
    counted = quotient < exact_from ? inverse : 0;
  }

  // `sizes` is what the worst rounding of each key would do.
  void AddPhase(int divisor, int phase, int count, const float* significands, const float* counted,
                const KeyArrays<kLanes>& sizes) {
    // Veltkamp's splitting: this rounds to nearest, in three operations that vectorise.
    const auto splitter = static_cast<float>(Pow2(kFp32.fraction_bits - fraction_bits_) + 1);
    const float factor = PhaseFactor(phase);
    Lanes sums[kReplays] = {};
    for (int i = 0; i < count * kLanes; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const float x = significands[i + lane] * factor;
        const float rounded = x * splitter - (x * splitter - x);
        const float error = (rounded - x) * counted[i + lane];
#pragma GCC unroll 4
        for (int replay = 0; replay < kReplays; ++replay)
          sums[replay][lane] += error * sizes[replay][i + lane];
      }
    }
    for (int replay = 0; replay < kReplays; ++replay) {
      Lanes& total = sums_[divisor * kPhases + phase][replay];
      for (int lane = 0; lane < kLanes; ++lane) total[lane] += sums[replay][lane];
    }
  }

  void Get(int replay, int lane, ReplayResults& results) const {
    for (int i = 0; i < kDivisors * kPhases; ++i) {
      results[i] = sums_[i][replay][lane] * Pow2(fraction_bits_ + 1) / PhaseFactor(i % kPhases);
    }
  }

 private:
  using Lanes = std::array<float, kLanes>;
  static constexpr int kByTop = 2;
  static constexpr int kByPrevious = 3;

  int fraction_bits_ = 0;
  Lanes factors_[kDivisors] = {};
  Lanes sums_[kDivisors * kPhases][kReplays] = {};
};

// Subnormal weights, whose rounding is biased: all those under half the smallest number are lost.
// They are rounded against kLevels maxima, from the highest that the contract allows downward.
template <int kLanes>
class UnderflowReplay {
 public:
  static constexpr int kLevels = 32;

  void SetFormat(const Precision& precision) {
    modes_ = precision.weight_truncation > 0 ? 2 : 1;
    // Weights that are subnormal in bf16 or fp32 are negligible anyway.
    if (precision.weights.exponent_bits == kFp32.exponent_bits) modes_ = 0;
    subnormal_numbers_ = static_cast<float>(Pow2(precision.weights.fraction_bits));
  }

  void SetLevel(int level, int lane, double subnormal_below, double largest_weight) {
    // From four times the largest weight on, every quantum loses them all.
    const double highest = std::min(subnormal_below / subnormal_numbers_, 4 * largest_weight);
    // The maxima lie closest together at the top, where they do most.
    quanta_[level][lane] =
        static_cast<float>(std::max(highest * std::exp2(-level * level / 64.0), kNegligibleWeight));
  }

  int Trials() const { return modes_ * kLevels; }

  // `projected` is what each weight is multiplied by.
  void AddTrial(int trial, int count, const float* weights, const KeyArrays<kLanes>& projected) {
    const float offset = trial < kLevels ? 0.5F : 0.0F;
    const Lanes quantum = quanta_[trial % kLevels];
    Lanes inverse;
    for (int lane = 0; lane < kLanes; ++lane) inverse[lane] = 1 / quantum[lane];
    Lanes sums[kReplays][kKinds] = {};
    for (int i = 0; i < count * kLanes; i += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        // A normal weight counts as the smallest normal number, which is exact.
        const float quanta = Smaller(weights[i + lane] * inverse[lane], subnormal_numbers_);
        const float error = static_cast<float>(static_cast<int>(quanta + offset)) - quanta;
#pragma GCC unroll 4
        for (int replay = 0; replay < kReplays; ++replay) {
          sums[replay][0][lane] += error * Larger(projected[replay][i + lane], 0.0F);
          sums[replay][1][lane] += error * Smaller(projected[replay][i + lane], 0.0F);
        }
      }
    }
    for (int i = 0; i < kReplays * kKinds; ++i) {
      Lanes& total = sums_[trial / kLevels][trial % kLevels][i / kKinds][i % kKinds];
      for (int lane = 0; lane < kLanes; ++lane)
        total[lane] += sums[i / kKinds][i % kKinds][lane] * quantum[lane];
    }
  }

  // The most that the row moves along `sign` times the direction. Keys with positive and with
  // negative g may lie in different splits, so each kind takes its own worst maximum. What lies
  // between two maxima is bounded by the step between them.
  double Reach(int replay, int lane, float sign) const {
    std::array<float, kKinds> furthest = {};
    for (int kind = 0; kind < kKinds; ++kind) {
      for (int mode = 0; mode < modes_; ++mode) {
        for (int level = 1; level < kLevels; ++level) {
          const float before = sign * sums_[mode][level - 1][replay][kind][lane];
          const float here = sign * sums_[mode][level][replay][kind][lane];
          furthest[kind] =
              std::max(furthest[kind], std::max(before, here) + std::fabs(here - before));
        }
      }
    }
    return furthest[0] + furthest[1];
  }

 private:
  using Lanes = std::array<float, kLanes>;
  static constexpr int kModes = 2;  // To nearest, and truncated.
  static constexpr int kKinds = 2;  // Of keys: with positive g, and with negative.

  int modes_ = 0;
  float subnormal_numbers_ = 0;
  Lanes quanta_[kLevels] = {};
  Lanes sums_[kModes][kLevels][kReplays][kKinds] = {};
};

// A split that one key dominates has a partial output next to that key's value, which lies on the
// output's grid, so rounding takes back the share eta of the other keys. Averaged over a binade,
// that is at most u / 2, and nothing once eta exceeds 2 u. Splits of 2, 4, ... 64 keys are tried,
// each standing for those up to twice as long; the last entry stands for all longer ones.
inline constexpr int kSplitLengths = 7;
template <int kLanes>
using Swallowed = std::array<std::array<std::array<float, kLanes>, kReplays>, kSplitLengths>;

// Over a block, `top` holds the weights, `rest` zeros and `sizes` p h; each is 0 from the block's
// end on. At each split's first key they become its largest weight, the sum of the others, and that
// largest key's sizes. Each member of the team adds its own part to `sums`.
template <int kLanes, typename Team>
inline void AddSwallowed(float* top, float* rest, KeyArrays<kLanes>& sizes, float u,
                         Swallowed<kLanes>& sums) {
  for (int length = 0; length < kSplitLengths - 1; ++length) {
    const int half = kLanes << length;
    for (int i = 2 * half * Team::Rank(); i < kBlockKeys * kLanes; i += 2 * half * Team::kSize) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        const int a = i + lane;
        const int b = a + half;
        const float top_a = top[a];
        const float top_b = top[b];
        const float best = Larger(top_a, top_b);
        const float others = rest[a] + rest[b] + Smaller(top_a, top_b);
        const float eta = others / best;
        const float most = eta < 2 * u ? u / 2 : 0;
        top[a] = best;
        rest[a] = others;
#pragma GCC unroll 4
        for (int replay = 0; replay < kReplays; ++replay) {
          const float size_a = sizes[replay][a];
          const float size_b = sizes[replay][b];
          const float size = top_a > top_b ? size_a : size_b;
          sizes[replay][a] = size;
          sums[length][replay][lane] += Smaller(2 * eta, most) * size;
        }
      }
    }
    Team::Sync();
  }
  if (Team::Rank() > 0) return;
  for (int replay = 0; replay < kReplays; ++replay) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (rest[lane] < 2 * u * top[lane]) sums.back()[replay][lane] += u / 2 * sizes[replay][lane];
    }
  }
}

}  // namespace lastbit
