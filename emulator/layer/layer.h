// Attention with W_UK and W_UV around it. Decode absorbs them into the query and the output, and
// prefill expands each key and value with them: the same function, rounded at different places.
#pragma once

#include "emulator/attention/recipe.h"
#include "emulator/attention/resolve.h"
#include "emulator/projection/projection.h"

namespace lastbit {

enum class LayerPath { kAbsorbed, kExpanded };
constexpr auto NamesOf(LayerPath) { return Names("absorbed", "expanded"); }

struct LayerProblem {
  AttentionProblem attention;  // The keys that each token sees. Its queries are zeros.
  std::vector<float> q_nope;   // [tokens][heads][w_uk.inputs]
  std::vector<float> q_pe;     // [tokens][heads][rope_width]
  int rope_width = 0;
  HeadMatrices w_uk;  // From a query to the latent width.
  HeadMatrices w_uv;  // From the latent width to an output.
  Format out_format = kBf16;
  LayerPath path = LayerPath::kAbsorbed;
};

LayerProblem ResolveLayer(const Case& source, const Conventions& conventions);

// [tokens][heads][w_uv.outputs]. `recipe` is that of the attention in the middle.
std::vector<float> ReplayLayer(const LayerProblem& problem, const Recipe& recipe,
                               const Execution& execution);

}  // namespace lastbit
