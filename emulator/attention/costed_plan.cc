#include "emulator/attention/costed_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "emulator/case/arrays.h"

namespace lastbit {
namespace {

// One band of rows against one tile of keys.
struct CostedBlock {
  size_t request;
  size_t band;
  int64_t first_key;
  int64_t cost;
};

struct Deal {
  std::vector<size_t> firsts;  // Each processor's first block.
  int64_t highest_load = 0;
};

// Equally long requests get lower bands, if there are then as many for every processor.
int64_t BandRows(const AttentionProblem& problem, const Recipe& recipe, int64_t processors) {
  int64_t tokens = 0;
  for (const Request& request : problem.requests) {
    if (request.length != problem.requests.front().length) return recipe.split_rows;
    tokens = std::max(tokens, request.tokens);
  }
  const int64_t rows = tokens * (problem.heads / problem.kv_heads);
  const int64_t bands = processors / std::gcd(std::ssize(problem.requests), processors);
  const bool fits = bands > 1 && rows % bands == 0 && rows / bands <= recipe.split_rows &&
                    2 * (rows / bands) >= recipe.split_rows;
  return fits ? rows / bands : recipe.split_rows;
}

// The kernel's own estimate of a block's time.
int64_t CostOfBlock(int64_t rows, int64_t keys) {
  return 6 * CeilDivide(rows, 16) + 10 * CeilDivide(keys, 64);
}

// A processor takes blocks in order, while at least half of the next fits its share of the rest.
Deal DealOut(const std::vector<CostedBlock>& blocks, int64_t processors) {
  int64_t rest = 0;
  for (const CostedBlock& block : blocks) rest += block.cost;
  Deal deal;
  for (size_t next = 0; next < blocks.size(); --processors) {
    const int64_t share = rest / processors;
    deal.firsts.push_back(next);
    int64_t load = blocks[next++].cost;
    while (next < blocks.size() && load + blocks[next].cost <= share + blocks[next].cost / 2) {
      load += blocks[next++].cost;
    }
    deal.highest_load = std::max(deal.highest_load, load);
    rest -= load;
  }
  return deal;
}

// Of the deals to about the root of the blocks' number or more, the first with the lowest load.
std::vector<size_t> FirstBlocks(const std::vector<CostedBlock>& blocks, int64_t processors) {
  if (std::ssize(blocks) <= processors) {
    std::vector<size_t> each(blocks.size());
    std::iota(each.begin(), each.end(), 0);
    return each;
  }
  const int64_t root = std::lround(std::sqrt(static_cast<double>(blocks.size()) + 0.25));
  Deal best = DealOut(blocks, std::min(root, processors));
  for (int64_t count = root + 1; count <= processors; ++count) {
    Deal deal = DealOut(blocks, count);
    if (deal.highest_load < best.highest_load) best = std::move(deal);
  }
  return best.firsts;
}

}  // namespace

CostedPlan PlanByCost(const AttentionProblem& problem, const Recipe& recipe) {
  const int64_t processors = problem.processor_count.value_or(recipe.processor_count);
  CostedPlan plan = {BandRows(problem, recipe, processors), {}};
  std::vector<CostedBlock> blocks;
  for (const Request& request : problem.requests) {
    const int64_t rows = request.tokens * (problem.heads / problem.kv_heads);
    for (int64_t row = 0; row < rows; row += plan.band_rows) {
      for (int64_t key = 0; key < request.length; key += recipe.tile) {
        blocks.push_back({plan.starts.size(), static_cast<size_t>(row / plan.band_rows), key,
                          CostOfBlock(std::min(plan.band_rows, rows - row),
                                      std::min<int64_t>(recipe.tile, request.length - key))});
      }
    }
    plan.starts.emplace_back(std::max<int64_t>(CeilDivide(rows, plan.band_rows), 1),
                             std::vector<int64_t>{0});
  }
  for (const size_t first : FirstBlocks(blocks, processors)) {
    const CostedBlock& block = blocks[first];
    if (block.first_key > 0) plan.starts[block.request][block.band].push_back(block.first_key);
  }
  return plan;
}

}  // namespace lastbit
