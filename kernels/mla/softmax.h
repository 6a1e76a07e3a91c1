// The scalar arithmetic of online softmax, merging and sinks. Device code that the CUDA and HIP
// kernels share. Compile it without contraction: each operator rounds once, and fmaf is the only
// fused operation. The includer supplies the hardware's Exp2, Log2 and Reciprocal.
#pragma once

#include <cfloat>
#include <cmath>

#include "mla/problem.h"

namespace lastbit::kernels {

inline constexpr float kLog2e = 1.44269504088896340736f;
inline constexpr float kLn2 = 0.69314718055994530942f;

// fp8 operands reach the matrix unit unscaled, so their scales are folded into these two.
struct Scales {
  float score;  // Turns a dot product into a base-2 logit.
  float value;
};

__device__ inline Scales LoadScales(const Problem& problem) {
  const float query = problem.q_scale != nullptr ? *problem.q_scale : 1.0f;
  const float cache = problem.kv_scale != nullptr ? *problem.kv_scale : 1.0f;
  return {(problem.sm_scale * kLog2e) * (query * cache), cache};
}

// One lane's share of a row's softmax. A hidden key has the score -inf.
struct RunningSoftmax {
  float peak = -FLT_MAX;  // Finite, so that a tile with no visible key changes nothing.
  float sum = 0;

  // Takes in a tile's largest score and returns the factor for everything summed so far.
  __device__ float Raise(float tile_peak, const Scales& scales) {
    const float previous = peak;
    peak = fmaxf(previous, tile_peak * scales.score);
    return Exp2(previous - peak);
  }
  __device__ float Weight(float score, const Scales& scales) const {
    return Exp2(fmaf(score, scales.score, -peak));
  }
  __device__ void Add(float factor, float tile_sum) { sum = fmaf(sum, factor, tile_sum); }
};

// Accumulated values times `factor` are the row's output. `lse` is in base 2.
struct Normaliser {
  float factor;
  float lse;
};

__device__ inline Normaliser Normalise(float peak, float sum) {
  if (sum == 0) return {0, -INFINITY};
  return {Reciprocal(sum), Log2(sum) + peak};
}

// Merges normalised parts one at a time.
struct RunningMerge {
  struct Weights {
    float old;
    float part;
    __device__ float Apply(float total, float value) const {
      return fmaf(total, old, value * part);
    }
  };

  float peak = -INFINITY;
  float sum = 0;

  __device__ Weights Add(float lse) {
    // An empty part's values are +0, and only adding -0 leaves every total as it is.
    if (lse == -INFINITY) return {1, -0.0f};
    if (lse == INFINITY) {
      *this = {lse, 1};
      return {0, 1};
    }
    const float previous = peak;
    peak = fmaxf(previous, lse);
    const Weights weights{Exp2(previous - peak), Exp2(lse - peak)};
    sum = fmaf(sum, weights.old, weights.part);
    return weights;
  }
};

}  // namespace lastbit::kernels
