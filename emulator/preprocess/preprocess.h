// The W8A8 fused preprocess: from hidden states to absorbed queries and a written cache.
#pragma once

#include "emulator/cache_write/cache_write.h"
#include "emulator/projection/projection.h"

namespace lastbit {

// Quantises its input to int8, multiplies exactly, and scales each output channel.
struct Int8Linear {
  float input_scale = 1;
  float input_offset = 0;
  int64_t inputs = 0;
  int64_t outputs = 0;
  Tensor weight;  // I8 [outputs][inputs], contiguous.
  std::vector<int64_t> bias;
  std::vector<float> scales;

  const int8_t* Row(int64_t output) const {
    return reinterpret_cast<const int8_t*>(weight.data) + output * inputs;
  }
};

// To fp16, then clamped, then to the nearest even integer. It is monotonic.
int ToInt8(double scaled);

struct PreprocessProblem {
  int64_t tokens = 0;
  std::vector<float> hidden;  // [tokens][down.inputs]
  Int8Linear down;            // Its outputs are a cache row, then the compressed query.
  std::vector<float> q_gamma;
  std::vector<float> q_beta;
  Int8Linear up;  // Its outputs are each head's nope part, then its rope part.
  HeadMatrices w_uk;
  CacheWrite write;
};

PreprocessProblem ResolvePreprocess(const Case& source);

// `source` with its queries, and with the cache as it is after the call.
Case Preprocess(Case source, const PreprocessProblem& problem, int threads);

}  // namespace lastbit
