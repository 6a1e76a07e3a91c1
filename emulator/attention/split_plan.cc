#include "emulator/attention/split_plan.h"

#include <algorithm>
#include <map>

#include "emulator/attention/split_counts.h"

namespace lastbit {
namespace {

using Starts = std::vector<int64_t>;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

Starts Chunks(int64_t length, int64_t chunk) {
  Starts starts = {0};
  for (int64_t start = chunk; chunk > 0 && start < length; start += chunk) starts.push_back(start);
  return starts;
}

std::vector<Starts> OfFirstBands(const CostedPlan& costed) {
  std::vector<Starts> plan;
  plan.reserve(costed.starts.size());
  for (const std::vector<Starts>& bands : costed.starts) plan.push_back(bands.front());
  return plan;
}

// What the plans know of a whole batch.
class Planner {
 public:
  Planner(const AttentionProblem& problem, const Recipe& recipe)
      : problem_(problem),
        recipe_(recipe),
        requests_(std::ssize(problem.requests)),
        processors_(problem.processor_count.value_or(recipe.processor_count)),
        count_(problem.num_kv_splits.value_or(recipe.split_count)) {
    for (const Request& request : problem.requests) {
      most_tokens_ = std::max(most_tokens_, request.tokens);
      longest_ = std::max(longest_, request.length);
      total_keys_ += request.length;
    }
  }

  // Round-robin splits start one tile apart.
  std::vector<Starts> Plan() const {
    switch (recipe_.split_plan) {
      case SplitPlan::kNone:
        break;
      case SplitPlan::kEven:
        return Each([this, count = Count()](int64_t length) { return Even(length, count); });
      case SplitPlan::kChunks:
        return Each([this](int64_t length) { return Chunks(length, recipe_.split_length); });
      case SplitPlan::kRoundRobin:
        return Each([this, count = Count()](int64_t length) {
          return Chunks(std::min(length, count * recipe_.tile), recipe_.tile);
        });
      case SplitPlan::kBalanced:
        return Each([chunk = BalancedChunk()](int64_t length) { return Chunks(length, chunk); });
      case SplitPlan::kPacked:
        return Packed();
      case SplitPlan::kDynamic:
      case SplitPlan::kSegments:
        return InWholeTiles(Counts());
      case SplitPlan::kCapped:
        return Each([this](int64_t length) { return Even(length, CappedCount(length)); });
      case SplitPlan::kWaves:
        return Each([chunk = WaveChunk()](int64_t length) { return Chunks(length, chunk); });
      case SplitPlan::kCosted:
        return OfFirstBands(PlanByCost(problem_, recipe_));
    }
    return {problem_.requests.size(), Starts{0}};
  }

  // For each request, if the plan cuts it into a number of ranges that some may be left out of.
  std::vector<int64_t> Counts() const {
    if (recipe_.split_plan == SplitPlan::kDynamic) return DynamicSplitCounts(problem_, recipe_);
    int64_t count = recipe_.split_plan == SplitPlan::kEven ? Count() : 1;
    if (recipe_.split_plan == SplitPlan::kSegments) count = SegmentCount(problem_, recipe_);
    std::vector<int64_t> counts(requests_, count);
    return counts;
  }

 private:
  std::vector<Starts> InWholeTiles(const std::vector<int64_t>& counts) const {
    std::vector<Starts> plan;
    for (int64_t i = 0; i < requests_; ++i) {
      const int64_t length = problem_.requests[i].length;
      plan.push_back(Chunks(length, CeilDiv(length, counts[i] * recipe_.tile) * recipe_.tile));
    }
    return plan;
  }

  template <typename ForLength>
  std::vector<Starts> Each(const ForLength& for_length) const {
    std::vector<Starts> plan;
    for (const Request& request : problem_.requests) plan.push_back(for_length(request.length));
    return plan;
  }

  int64_t Granules(int64_t length) const { return CeilDiv(length, recipe_.split_granule); }

  Starts Even(int64_t length, int64_t count) const {
    Starts starts = Chunks(length, CeilDiv(Granules(length), count) * recipe_.split_granule);
    if (starts.size() > 1 && length - starts.back() <= recipe_.split_tail) starts.pop_back();
    return starts;
  }

  // The share of whole waves of `slots` that `blocks` fill.
  static double Occupancy(int64_t blocks, int64_t slots) {
    return static_cast<double>(blocks) / static_cast<double>(CeilDiv(blocks, slots) * slots);
  }

  // Without a given count, AITER's choice: occupancy weighed against a fixed cost for each split.
  int64_t Count() const {
    if (count_ > 0) return count_;
    constexpr int64_t kMostSplits = 16;
    constexpr double kCostInKeys = 84.1;
    const double mean = static_cast<double>(total_keys_) / static_cast<double>(requests_);
    int64_t best = 1;
    double best_merit = 0;
    for (int64_t count = 1; count <= kMostSplits; ++count) {
      const double merit = Occupancy(requests_ * count, processors_) * mean /
                           (mean + kCostInKeys * static_cast<double>(count));
      if (merit > best_merit) best = count;
      best_merit = std::max(best_merit, merit);
    }
    const int64_t shortest = recipe_.split_length;
    if (shortest == 0) return best;
    const int64_t spare_keys = std::abs(total_keys_ - most_tokens_ * requests_) / requests_;
    const int64_t cap =
        std::min(CeilDiv(total_keys_, requests_ * shortest), spare_keys / shortest + 1);
    return std::max<int64_t>(std::min(best, cap), 1);
  }

  int64_t CappedCount(int64_t length) const {
    const int64_t cap = std::min(length / recipe_.split_length, CeilDiv(processors_, requests_));
    return std::max<int64_t>(count_ > 0 ? std::min(count_, cap) : cap, 1);
  }

  // FlashInfer: each tile of query rows reads the keys that its last row sees, and processors work
  // in pairs if the mean request has more than one such tile.
  int64_t BalancedChunk() const {
    const int64_t cluster = problem_.Rows() / requests_ > recipe_.split_rows ? 2 : 1;
    const int64_t tile_rows = cluster * recipe_.split_rows;
    int64_t load = 0;
    for (const Request& request : problem_.requests) {
      for (int64_t row = 0; row < request.tokens * problem_.heads; row += tile_rows) {
        const int64_t tokens = std::min(CeilDiv(row + tile_rows, problem_.heads), request.tokens);
        load += problem_.Visible(request, request.first_token + tokens - 1);
      }
    }
    const int64_t share = CeilDiv(load, std::max<int64_t>(processors_ / cluster, 1));
    if (share <= 8) return 32;
    if (share <= 16) return 64;
    if (share <= 32) return 128;
    return share <= 64 ? 192 : CeilDiv(share, 256) * 256;
  }

  std::vector<Starts> Packed() const {
    const int64_t alike = recipe_.split_lists_alike ? problem_.lists_per_request : 1;
    std::map<int64_t, std::vector<int64_t>> calls;  // The requests of each, by its most tokens.
    for (int64_t request = 0; request < requests_; request += alike) {
      const int64_t own = problem_.requests[request].tokens;
      calls[recipe_.split_by_query_count ? own : most_tokens_].push_back(request);
    }
    std::vector<Starts> plan(requests_, Starts{0});
    for (const auto& [tokens, requests] : calls) {
      if (tokens > 0) Pack(requests, alike * tokens * problem_.heads, plan);
    }
    for (int64_t request = 0; request < requests_; ++request) {
      plan[request] = plan[request - request % alike];
    }
    return plan;
  }

  // FlashMLA, and AITER's fast persistent mode. Every piece of a request also costs the overhead.
  void Pack(const std::vector<int64_t>& requests, int64_t rows, std::vector<Starts>& plan) const {
    const int64_t overhead = rows >= recipe_.split_overhead_min_rows ? recipe_.split_overhead : 0;
    const auto cost_of = [&](int64_t request) {
      const int64_t granules = Granules(problem_.requests[request].length);
      return std::max<int64_t>(granules, recipe_.split_empty_granules) + overhead;
    };
    int64_t parts = processors_ / CeilDiv(rows, recipe_.split_rows);
    // A plan that has no count of its own takes none from the case either.
    if (recipe_.split_count > 0) parts = std::min(parts, count_ * std::ssize(requests));
    int64_t total = 0;
    for (const int64_t request : requests) total += cost_of(request);
    const int64_t budget = CeilDiv(total, std::max<int64_t>(parts, 1)) + overhead;

    int64_t room = budget;
    for (const int64_t request : requests) {
      Starts& starts = plan[request];
      int64_t cost = cost_of(request);
      for (; cost > room; room = budget) {
        if (room <= overhead) continue;
        starts.push_back(starts.back() + (room - overhead) * recipe_.split_granule);
        cost -= room - overhead;
      }
      room -= cost;
    }
  }

  // FlashAttention-2: two blocks fit a processor, and every head of every request has its own.
  int64_t WaveChunk() const {
    constexpr int64_t kMostSplits = 128;
    const int64_t slots = 2 * processors_;
    const int64_t blocks = requests_ * problem_.heads * CeilDiv(most_tokens_, recipe_.split_rows);
    const int64_t tiles = CeilDiv(longest_, recipe_.tile);
    if (count_ > 0) return CeilDiv(tiles, count_) * recipe_.tile;
    if (5 * blocks >= 4 * slots) return 0;
    std::vector<int64_t> counts;
    double fullest = 0;
    for (int64_t count = 1; count <= std::min({kMostSplits, slots, tiles}); ++count) {
      if (count > 1 && CeilDiv(tiles, count) == CeilDiv(tiles, count - 1)) continue;
      counts.push_back(count);
      fullest = std::max(fullest, Occupancy(blocks * count, slots));
    }
    for (const int64_t count : counts) {
      if (Occupancy(blocks * count, slots) >= 0.85 * fullest) {
        return CeilDiv(tiles, count) * recipe_.tile;
      }
    }
    return 0;
  }

  const AttentionProblem& problem_;
  const Recipe& recipe_;
  int64_t requests_;
  int64_t processors_;
  int64_t count_;
  int64_t most_tokens_ = 1;
  int64_t longest_ = 0;
  int64_t total_keys_ = 0;
};

}  // namespace

std::vector<std::vector<Split>> PlanSplits(const AttentionProblem& problem, const Recipe& recipe) {
  if (problem.requests.empty()) return {};
  const std::vector<Starts> planned = Planner(problem, recipe).Plan();
  std::vector<std::vector<Split>> plan(problem.requests.size());
  for (size_t index = 0; index < plan.size(); ++index) {
    const Request& request = problem.requests[index];
    const bool recorded = !request.split_starts.empty();
    const bool dealt = !recorded && recipe.split_plan == SplitPlan::kRoundRobin;
    const Starts& starts = recorded ? request.split_starts : planned[index];
    for (size_t i = 0; i < starts.size(); ++i) {
      const int64_t end = dealt || i + 1 == starts.size() ? request.length : starts[i + 1];
      plan[index].push_back({starts[i], end, recipe.tile * (dealt ? std::ssize(starts) : 1)});
    }
  }
  return plan;
}

SplitPlanner::SplitPlanner(const AttentionProblem& problem, const Recipe& recipe)
    : problem_(problem), recipe_(recipe), splits_(PlanSplits(problem, recipe)) {
  if (problem.requests.empty()) return;
  counts_ = Planner(problem, recipe).Counts();
  if (recipe.split_plan == SplitPlan::kCosted) costed_ = PlanByCost(problem, recipe);
}

int64_t SplitPlanner::RowInRequest(const RowTile& tile) const {
  const int group = problem_.heads / problem_.kv_heads;
  const auto [token, head] = problem_.PlaceOf(tile.rows[0]);
  return (token - problem_.requests[tile.request].first_token) * group + head % group;
}

KeyRange SplitPlanner::KeysOfBlock(const RowTile& tile) const {
  const Request& request = problem_.requests[tile.request];
  const int group = problem_.heads / problem_.kv_heads;
  const int64_t row = RowInRequest(tile);
  const int64_t first_row = row - row % recipe_.split_rows;
  const int64_t last_row = std::max(first_row + recipe_.split_rows, row + tile.size) - 1;
  const int64_t first = request.first_token + first_row / group;
  const int64_t last = request.first_token + std::min(last_row / group, request.tokens - 1);
  const bool shifts = recipe_.tile_origin == TileOrigin::kWindow;
  return {shifts ? problem_.visibility.Band(request, first).begin : 0,
          problem_.Visible(request, last)};
}

std::vector<Split> SplitPlanner::For(const RowTile& tile) const {
  const Request& request = problem_.requests[tile.request];
  std::vector<Split> splits = splits_[tile.request];
  const int64_t count = counts_[tile.request];
  if (costed_ && request.split_starts.empty()) {
    splits.clear();
    const int64_t band = RowInRequest(tile) / costed_->band_rows;
    for (const int64_t start : costed_->starts[tile.request][band]) {
      if (!splits.empty()) splits.back().end = start;
      splits.push_back({start, request.length, recipe_.tile});
    }
  }
  if (recipe_.split_plan == SplitPlan::kDynamic && request.split_starts.empty()) {
    const KeyRange keys = KeysOfBlock(tile);
    const int64_t chunk = CeilDiv(keys.Size(), count * recipe_.tile) * recipe_.tile;
    splits.clear();
    for (int64_t i = 0; i < count; ++i) {
      splits.push_back({keys.begin + i * chunk, keys.begin + (i + 1) * chunk, recipe_.tile});
    }
  } else if (recipe_.tile_origin == TileOrigin::kWindow) {
    const int64_t origin = KeysOfBlock(tile).begin;
    for (Split& split : splits) split.begin = std::max(split.begin, origin);
  }
  if (recipe_.merge == Merge::kTritonSum && std::ssize(splits) < count) {
    splits.resize(count, {request.length, request.length, recipe_.tile});
  }
  if (recipe_.tile_origin == TileOrigin::kOwnKeys) {
    for (Split& split : splits) split.restart = request.length - request.tokens;
  }
  splits.front().is_first = true;
  return splits;
}

Split WithinTile(Split split, const RowTile& tile) {
  const int64_t first_seen = tile.origin + tile.start;
  if (split.restart <= first_seen) split.begin = std::max(split.begin, split.restart);
  const int64_t unseen = std::max<int64_t>(first_seen - split.begin, 0);
  split.begin += unseen - unseen % (2 * split.stride) - tile.origin;
  split.end -= tile.origin;
  split.restart -= tile.origin;
  return split;
}

std::optional<std::string> IgnoredSplitCount(const AttentionProblem& problem,
                                             const Recipe& recipe) {
  using enum SplitPlan;
  const int64_t count = problem.num_kv_splits.value_or(0);
  if (count == 0) return std::nullopt;
  int64_t recorded = 0;
  for (const Request& request : problem.requests) {
    recorded = std::max(recorded, std::ssize(request.split_starts));
  }
  if (recorded == count) return std::nullopt;
  if (recorded > 0) {
    return Text("num_kv_splits = {} is ignored: the case records its splits in 'kv_split_starts'.",
                count);
  }
  const SplitPlan plan = recipe.split_plan;
  const bool ignores = (plan == kNone && count > 1) || plan == kChunks || plan == kBalanced ||
                       plan == kCosted || (plan == kPacked && recipe.split_count == 0);
  if (!ignores) return std::nullopt;
  return Text(
      "num_kv_splits = {} is ignored: the recipe's split_plan is '{}', which takes no count. Set "
      "it "
      "to 'even' to choose one.",
      count, Name(plan));
}

}  // namespace lastbit
