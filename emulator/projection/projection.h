// One matrix for each head: the absorption of W_UK into a query, or the projection by W_UV.
#pragma once

#include "emulator/case/case.h"
#include "support/parallel.h"

namespace lastbit {

struct HeadMatrices {
  int heads = 0;
  int inputs = 0;
  int outputs = 0;
  Format format = kBf16;
  std::vector<float> values;  // [heads][inputs][outputs]

  const float* Of(int64_t head) const { return &values[head * inputs * outputs]; }
};

// `shape` is [heads, inputs, outputs], with kAny where any size will do.
HeadMatrices ResolveMatrices(const Case& source, std::string_view name, const Shape& shape);

struct ProjectionProblem {
  int64_t tokens = 0;
  std::vector<float> x;  // [tokens][heads][inputs]
  HeadMatrices weight;
  Format out_format = kBf16;
};

ProjectionProblem ResolveProjection(const Case& source);

// [tokens][heads][outputs]: one fp32 FMA a product, then one rounding.
std::vector<float> Project(std::span<const float> x, const HeadMatrices& weight,
                           const Format& out_format, int threads);

}  // namespace lastbit
