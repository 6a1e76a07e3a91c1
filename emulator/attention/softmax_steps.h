// The scalar fp32 steps that recipes choose between.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <span>

#include "emulator/attention/recipe.h"

namespace lastbit {

// One value for each row of a tile.
using Lanes = std::array<float, kTileRows>;

constexpr Lanes AllLanes(float value) {
  Lanes lanes;
  lanes.fill(value);
  return lanes;
}

void FlushIf(const Recipe& recipe, std::span<float> values);

// What a logarithm in one base is multiplied by to give one in another.
float BaseFactor(LseBase from, LseBase to);

// c, in fp32.
float Base2Scale(ScaleProduct product, double sm_scale);

LseBase BaseOf(ExpFunction function);
LseBase BaseOf(LogFunction function);

// The function that gives a logarithm which is wanted in `base`.
LogFunction LogFor(LogFunction function, LseBase base);

// Each in the function's own base.
float Exp(ExpFunction function, float x);
void ExpArray(ExpFunction function, std::span<float> values);
float Log(LogFunction function, float x);

// Replaces each x by base^x: a power of two times a minimax polynomial of the fraction, of degree
// 2, 3 or 4. Results below 2^-126 are 0.
void PolynomialExpArray(int degree, LseBase base, std::span<float> values);
// A bound on its relative error; 0 for the degree 0, which stands for no polynomial.
double PolynomialExpError(int degree);

// Divides by one denominator, the way a recipe says.
class Divider {
 public:
  Divider(Division division, float denominator);

  float operator()(float x) const {
    return divides_ ? x / denominator_ : x * prescale_ * reciprocal_;
  }
  void Apply(std::span<float> values) const;

 private:
  bool divides_;
  float denominator_;
  float prescale_;
  float reciprocal_;
};

// Adds `terms` and leaves them changed. A butterfly takes missing terms as zero.
template <typename T, typename Add>
T Reduce(Reduction order, std::span<T> terms, const Add& add) {
  const size_t count = terms.size();
  if (order == Reduction::kSequential) {
    for (size_t i = 1; i < count; ++i) terms[0] = add(terms[0], terms[i]);
  } else if (order == Reduction::kRising) {
    for (size_t step = 1; step < count; step *= 2) {
      for (size_t i = 0; i + step < count; i += 2 * step) terms[i] = add(terms[i], terms[i + step]);
    }
  } else {
    for (size_t step = std::bit_ceil(count) / 2; step > 0; step /= 2) {
      for (size_t i = 0; i < step && i + step < count; ++i) {
        terms[i] = add(terms[i], terms[i + step]);
      }
    }
  }
  return terms[0];
}

// The scales of queries and keys that the matrix unit did not see.
struct FoldedScales {
  float queries = 1;
  float keys = 1;
  bool applied = false;  // Each key's score has had sm_scale already, with the key's own scale.

  float Times(float scale, ScaleOrder order) const {
    return order == ScaleOrder::kInTurn ? scale * queries * keys : scale * (queries * keys);
  }
};

// Whether the cap is left out of the scores, and takes the place of sm_scale.
bool FoldsCap(const Recipe& recipe, const ScoreFunction& function);

// How a raw score S becomes the score x = (S * first) * last of which m is the maximum, and how
// both go on to weights and to an LSE.
class ScoreUnits {
 public:
  // A score that is capped or biased has had every scale already, and stands in for S.
  ScoreUnits(const Recipe& recipe, const ScoreFunction& function, FoldedScales folded);

  float Scaled(float raw) const { return raw * first_ * last_; }

  // What m is multiplied by to give a logarithm in `base`.
  float Factor(LseBase base) const { return base == LseBase::kTwo ? to_base2_ : to_natural_; }

  // Replaces raw scores, laid out [key][kTileRows], by the arguments of exp.
  void WeightArguments(const Lanes& max, bool tile_is_short, std::span<float> scores) const;

  // What a sink adds to the l of `max`.
  float SinkWeight(float sink, float max) const;

  // The factor a.
  float Rescale(float old_max, float max) const;

  float Lse(float max, float sum, LseBase base) const;

 private:
  // m * k, less the weights' offset.
  float Subtrahend(float max) const;

  const Recipe& recipe_;
  float first_ = 1;
  float last_ = 1;
  float to_base2_ = 1;
  float to_natural_ = 1;
  float to_exp_ = 1;
};

}  // namespace lastbit
