#include "emulator/attention/split_counts.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "emulator/attention/call_shape.h"
#include "numerics/special_functions.h"

namespace lastbit {
namespace {

constexpr int64_t kMostLaunched = 128;

int64_t BlocksOf(int64_t count, int64_t size) { return (count + size - 1) / size; }

// The fewest splits that nearly fill whole waves, were the longest request alone in the batch.
int64_t DynamicLimit(const AttentionProblem& problem, const Recipe& recipe, int64_t processors) {
  const CallShape shape = CallShapeOf(problem);
  const Visibility& rules = problem.visibility;
  const int64_t longest = LongestRequest(problem);
  int64_t keys = longest;
  if (shape[ShapeKey::kWindow] != 0 && rules.window_left != kNoWindow) {
    int64_t right = shape[ShapeKey::kQueries] - 1;
    if (rules.window_right != kNoWindow) right = std::min(right, rules.window_right);
    keys = std::min(keys, rules.window_left + (rules.causal ? 0 : right) + 1 + recipe.split_rows);
  }
  const int64_t row_blocks = BlocksOf(shape[ShapeKey::kRows], recipe.split_rows);
  const int64_t blocks = problem.kv_heads * row_blocks;
  if (static_cast<float>(blocks) >= 0.8F * static_cast<float>(processors)) {
    // Then it splits only so that a head's keys fit the L2 cache.
    constexpr int64_t kL2Bytes = 50 << 20;
    const int64_t bytes =
        longest * (problem.qk_width + problem.value_width) * shape[ShapeKey::kQueryBits] / 8;
    const bool masked = shape[ShapeKey::kWindow] != 0 || shape[ShapeKey::kCausal] != 0;
    if (masked || row_blocks < 2 * processors) return 1;
    return std::clamp<int64_t>(BlocksOf(bytes, kL2Bytes), 1, kMostLaunched);
  }
  const int64_t tiles = BlocksOf(keys, recipe.tile);
  if (tiles <= 4) return 1;
  std::vector<float> occupancies;
  for (int64_t count = 1; count <= std::min({kMostLaunched, processors, tiles}); ++count) {
    const float waves = static_cast<float>(blocks * count) / static_cast<float>(processors);
    occupancies.push_back(waves / std::ceil(waves));
  }
  const double enough = 0.85 * std::ranges::max(occupancies);
  return std::ranges::find_if(occupancies, [&](float own) { return own >= enough; }) -
         occupancies.begin() + 1;
}

}  // namespace

std::vector<int64_t> DynamicSplitCounts(const AttentionProblem& problem, const Recipe& recipe) {
  constexpr size_t kLargestSplitBatch = 992;
  const int64_t processors = problem.processor_count.value_or(recipe.processor_count);
  int64_t limit = problem.num_kv_splits.value_or(recipe.split_count);
  if (limit == 0) limit = DynamicLimit(problem, recipe, processors);
  if (problem.requests.size() > kLargestSplitBatch) limit = 1;

  const int group = problem.heads / problem.kv_heads;
  int64_t tiles = 0;
  for (const Request& request : problem.requests) {
    tiles +=
        BlocksOf(request.tokens * group, recipe.split_rows) * BlocksOf(request.length, recipe.tile);
  }
  // The GPU works this out, with a margin of a tenth and a fast division.
  const float load = static_cast<float>(tiles) * 1.1F * static_cast<float>(problem.kv_heads);
  const auto share = static_cast<int64_t>(std::ceil(load * RcpFtz(static_cast<float>(processors))));
  std::vector<int64_t> counts;
  for (const Request& request : problem.requests) {
    const int64_t own =
        BlocksOf(BlocksOf(request.length, recipe.tile), std::max<int64_t>(share, 1));
    counts.push_back(std::clamp<int64_t>(own, 1, limit));
  }
  return counts;
}

int64_t SegmentCount(const AttentionProblem& problem, const Recipe& recipe) {
  constexpr int64_t kFewestSegments = 8;
  constexpr int64_t kFewestRows = 16;  // Of a program.
  if (const int64_t given = problem.num_kv_splits.value_or(recipe.split_count)) return given;
  const CallShape shape = CallShapeOf(problem);
  const int64_t group = shape[ShapeKey::kGroup];
  const int64_t programs =
      std::ssize(problem.requests) * problem.kv_heads * BlocksOf(group, recipe.split_rows) *
      BlocksOf(shape[ShapeKey::kQueries], std::max<int64_t>(kFewestRows / group, 1));
  const int64_t processors = problem.processor_count.value_or(recipe.processor_count);
  const int64_t wanted = std::min({2 * BlocksOf(4 * processors, programs),
                                   BlocksOf(LongestRequest(problem), recipe.tile), kMostLaunched});
  return std::max(static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted))),
                  kFewestSegments);
}

}  // namespace lastbit
