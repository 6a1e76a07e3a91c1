#include "emulator/indexer/replay.h"

#include <cmath>

#include "numerics/tile_product.h"

namespace lastbit {
namespace {

constexpr int kMostChains = 64;
constexpr int64_t kKeysPerTask = 256;

// `dots` are those of one key, a tile of heads apart by `tile_stride`.
float SumHeads(const IndexerRecipe& recipe, std::span<const float> weights, const float* dots,
               int64_t tile_stride, float scale) {
  std::array<float, kMostChains> sums = {};
  const int heads = static_cast<int>(weights.size());
  for (int turn = 0; turn < heads + recipe.chains; ++turn) {
    const int head = recipe.second_first && turn < 2 * recipe.chains ? turn ^ recipe.chains : turn;
    if (head >= heads) continue;
    float& sum = sums[head & (recipe.chains - 1)];
    const float dot = dots[head / kTileRows * tile_stride + head % kTileRows];
    sum = std::fma(std::max(0.0F, dot), weights[head], sum);
  }
  const bool scales_pairs = recipe.key_scaling == KeyScaling::kEachPair && recipe.chains > 1;
  for (int half = recipe.chains / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) {
      const int first = recipe.neighbors_first ? 2 * i : i;
      sums[i] = sums[first] + sums[first + (recipe.neighbors_first ? 1 : half)];
      if (scales_pairs && half == recipe.chains / 2) sums[i] *= scale;
    }
  }
  return scales_pairs ? sums[0] : sums[0] * scale;
}

void ReplayKeys(const IndexerProblem& problem, const IndexerRecipe& recipe, int64_t token,
                int64_t first, int count, float* row) {
  const size_t width = problem.width;
  std::vector<float> keys(count * width);
  std::vector<float> scales(count);
  for (int key = 0; key < count; ++key) {
    scales[key] = problem.ReadKey(problem.spans[token], first + key, {&keys[key * width], width});
  }
  const int64_t tile_stride = int64_t{count} * kTileRows;
  std::vector<float> dots((problem.heads + kTileRows - 1) / kTileRows * tile_stride);
  for (int first_head = 0; first_head < problem.heads; first_head += kTileRows) {
    std::vector<float> queries(width * kTileRows);
    for (int lane = 0; lane < std::min(kTileRows, problem.heads - first_head); ++lane) {
      const float* query = problem.Query(token, first_head + lane);
      for (size_t k = 0; k < width; ++k) queries[k * kTileRows + lane] = query[k];
    }
    MultiplyTile({recipe.matrix_unit, problem.operands, queries.data(), keys.data(), problem.width,
                  1, problem.width, count},
                 &dots[first_head / kTileRows * tile_stride]);
  }
  const auto weights = std::span(problem.weights).subspan(token * problem.heads, problem.heads);
  for (int64_t key = 0; key < count; ++key) {
    const float sum = SumHeads(recipe, weights, &dots[key * kTileRows], tile_stride, scales[key]);
    row[first + key] =
        RoundTo(sum, problem.out_format, Rounding::kNearestEven, Overflow::kNonFinite);
  }
}

}  // namespace

void Validate(const IndexerRecipe& recipe) {
  if (recipe.chains < 1 || recipe.chains > kMostChains ||
      !std::has_single_bit(static_cast<unsigned>(recipe.chains))) {
    Refuse("indexer.chains is {}, but must be a power of two up to {}", recipe.chains, kMostChains);
  }
}

std::vector<float> ReplayIndexer(const IndexerProblem& problem, const IndexerRecipe& recipe,
                                 const Execution& execution) {
  InstructionLength(recipe.matrix_unit, problem.operands);  // Refuses a unit without fp8.
  std::vector<float> logits(problem.tokens * problem.columns, -INFINITY);
  ForEachTask(problem.Costs(), execution, [&](int64_t token, int threads) {
    const KeySpan& span = problem.spans[token];
    ParallelFor((span.Length() + kKeysPerTask - 1) / kKeysPerTask, threads, [&](int64_t task) {
      const int64_t first = span.begin + task * kKeysPerTask;
      ReplayKeys(problem, recipe, token, first,
                 static_cast<int>(std::min(kKeysPerTask, span.end - first)),
                 &logits[token * problem.columns]);
    });
  });
  return logits;
}

}  // namespace lastbit
