#include "emulator/attention/replay.h"

#include <algorithm>
#include <cmath>

#include "emulator/attention/epilogue.h"
#include "emulator/attention/formed_queries.h"
#include "numerics/convert.h"

namespace lastbit {
namespace {

std::vector<ReplaySetting> SettingsOf(const AttentionProblem& problem, const Recipe& recipe,
                                      MultiplyFunction multiply) {
  Validate(recipe);
  std::vector<ReplaySetting> settings;
  for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
    const OperandPlan operands(problem, recipe, kv_head);
    settings.push_back(
        {problem, recipe, operands, {recipe, problem.score, operands.folded}, multiply});
  }
  return settings;
}

// Null if the recipe takes the problem as it is.
std::shared_ptr<const AttentionProblem> Prepared(const AttentionProblem& problem,
                                                 const Recipe& recipe) {
  const bool compacts = recipe.compact_lists && problem.sparse;
  if (recipe.query == QueryForm() && !compacts) return nullptr;
  auto prepared = std::make_shared<AttentionProblem>(WithQueriesOf(recipe, problem));
  for (Request& request :
       std::span(prepared->requests).first(compacts ? problem.requests.size() : 0)) {
    // The holes stay behind the list's end, since tiles of rows still reach that far.
    const auto holes = std::ranges::stable_partition(request.page_starts,
                                                     [](int64_t slot) { return slot != kNoKey; });
    request.length = holes.begin() - request.page_starts.begin();
  }
  return prepared;
}

AttentionOutputs ReplayWith(const Replayer& replayer, const AttentionProblem& problem,
                            const Execution& execution) {
  return GatherTiles(problem, execution,
                     [&](const RowTile& tile, int threads) { return replayer.Run(tile, threads); });
}

}  // namespace

Replayer::Replayer(const AttentionProblem& problem, const Recipe& recipe, MultiplyFunction multiply)
    : formed_(Prepared(problem, recipe)),
      settings_(SettingsOf(formed_ ? *formed_ : problem, recipe, multiply)),
      planner_(formed_ ? *formed_ : problem, recipe) {}

void MatchEmptyRow(const Recipe& recipe, std::span<const float> kernel, std::span<float> replay) {
  const bool allows_nan = recipe.empty_output == EmptyOutput::kZeroOrNan;
  for (size_t i = 0; i < replay.size(); ++i) {
    if (kernel[i] == replay[i] || (allows_nan && std::isnan(kernel[i]))) replay[i] = kernel[i];
  }
}

bool SeesAnyKey(const AttentionProblem& problem, const RowTile& tile, int lane) {
  for (int64_t position = tile.first[lane]; position < tile.visible[lane]; ++position) {
    if (Sees(problem, tile, lane, position) && KeyRow(problem, tile, position) != kNoKey)
      return true;
  }
  return false;
}

AttentionOutputs Replayer::Run(const RowTile& tile, int threads) const {
  const ReplaySetting& setting = settings_[tile.kv_head];
  const AttentionProblem& problem = setting.problem;
  const Array<float> queries = ReadQueries(problem, setting.recipe, setting.operands, tile);
  if (setting.requires_finite && std::isinf(LargestMagnitude(queries))) {
    RequireFiniteOperands(problem, tile, Dequantization::kExact);
  }
  std::vector<Split> splits = SplitsOf(tile);
  for (Split& split : splits) split = WithinTile(split, tile);
  std::vector<SplitState> states(splits.size());
  std::vector<int64_t> costs;
  for (const Split& split : splits) {
    const int64_t span = std::max<int64_t>(std::min(split.end, tile.length) - split.begin, 0);
    costs.push_back(span * setting.recipe.tile / split.stride * kTileRows *
                    (problem.qk_width + problem.value_width));
  }
  ForEachTask(costs, {threads}, [&](int64_t i, int own_threads) {
    states[i] = ReplaySplit(setting, tile, queries, splits[i], own_threads);
  });

  const size_t width = problem.value_width;
  AttentionOutputs outputs{std::vector<float>(tile.size * width), std::vector<float>(tile.size)};
  for (int lane = 0; lane < tile.size; ++lane) {
    const auto head = static_cast<int>(tile.rows[lane] % problem.heads);
    outputs.lse[lane] =
        FinishRow(setting, states, lane, head, std::span(outputs.out).subspan(lane * width, width));
  }
  return outputs;
}

AttentionOutputs GatherTiles(
    const AttentionProblem& problem, const Execution& execution,
    const std::function<AttentionOutputs(const RowTile&, int)>& replay_tile) {
  const std::vector<RowTile> tiles = RowTiles(problem);
  const int64_t width = problem.value_width;
  AttentionOutputs outputs{std::vector<float>(problem.Rows() * width),
                           std::vector<float>(problem.Rows())};
  ForEachTask(TileCosts(problem, tiles), execution, [&](int64_t index, int threads) {
    const RowTile& tile = tiles[index];
    const AttentionOutputs own = replay_tile(tile, threads);
    for (int lane = 0; lane < tile.size; ++lane) {
      std::copy_n(&own.out[lane * width], width, &outputs.out[tile.rows[lane] * width]);
      outputs.lse[tile.rows[lane]] = own.lse[lane];
    }
  });
  return outputs;
}

AttentionOutputs Replay(const AttentionProblem& problem, const Recipe& recipe,
                        const Execution& execution) {
  return ReplayWith({problem, recipe}, problem, execution);
}

AttentionOutputs ReplayFinite(const AttentionProblem& problem, const Recipe& recipe,
                              const Execution& execution) {
  Replayer replayer(problem, recipe);
  replayer.RequireFinite();
  return ReplayWith(replayer, problem, execution);
}

AttentionOutputs ReplaySlowly(const AttentionProblem& problem, const Recipe& recipe,
                              const Execution& execution) {
  return ReplayWith({problem, recipe, MultiplyTileSlowly}, problem, execution);
}

}  // namespace lastbit
