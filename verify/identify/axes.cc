#include "verify/identify/axes.h"

#include <algorithm>

#include "verify/identify/triton_recipes.h"

namespace lastbit {
namespace {

template <typename T>
Axis Over(std::string name, T Recipe::*field, const std::vector<std::type_identity_t<T>>& values) {
  Axis axis{std::move(name), {}};
  for (const T value : values) axis.values.emplace_back([=](Recipe& to) { to.*field = value; });
  return axis;
}

template <NamedEnum Enum>
Axis Over(std::string name, Enum Recipe::*field) {
  return Over(std::move(name), field, AllOf<Enum>());
}

Axis Over(std::string name, bool Recipe::*field) {
  return Over(std::move(name), field, {false, true});
}

// A plan may count in tiles, or only seem to. So each tile comes once with the plan following it,
// and once with the splits left where they are.
Axis Tiles() {
  Axis axis{"tile", {}};
  for (const int tile : {16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256, 512}) {
    axis.values.emplace_back([tile](Recipe& to) {
      if (to.split_granule == to.tile) to.split_granule = tile;
      to.tile = tile;
    });
    axis.values.emplace_back([tile](Recipe& to) {
      if (to.split_plan == SplitPlan::kRoundRobin && tile < to.tile) {
        to.split_plan = SplitPlan::kChunks;
        to.split_length = to.tile;
      }
      to.tile = tile;
    });
  }
  return axis;
}

Axis Traversals() {
  Axis axis{"traversal", {}};
  for (const Traversal traversal : AllOf<Traversal>()) {
    axis.values.emplace_back([traversal](Recipe& to) {
      to.traversal = traversal;
      if (to.IsPaired()) to.accumulation = Accumulation::kChained;
    });
  }
  return axis;
}

Axis LaneLayouts() {
  Axis axis{"sum_lanes", {}};
  for (const auto& layout : {std::pair{4, 2}, {4, 4}, {2, 4}, {4, 1}, {1, 1}, {16, 1}, {32, 1}}) {
    axis.values.emplace_back([layout](Recipe& to) { std::tie(to.sum_lanes, to.sum_run) = layout; });
  }
  return axis;
}

// Each size of group comes once with a warp for every group, and once with the warps as they are.
Axis SumGroups() {
  Axis axis{"sum_group", {}};
  for (const int group : {0, 8, 16, 32, 64}) {
    axis.values.emplace_back([group](Recipe& to) { to.sum_group = group; });
    axis.values.emplace_back([group](Recipe& to) {
      to.sum_group = group;
      to.sum_warps = 0;
    });
  }
  return axis;
}

// How tl.sum adds a tile's weights. With mma.sync, Triton deals runs of 8 keys out to the warps.
// With wgmma, or with more rows than columns of output, each warp has whole rows.
Axis TritonLayouts() {
  Axis axis{"sum_warps", {}};
  for (const int warps : {1, 2, 4, 8, 16}) {
    axis.values.emplace_back([warps](Recipe& to) { SumAsTriton(warps, to); });
  }
  return axis;
}

// These two set many fields at once, so neither is a field's axis.
const Axis& TritonSteps() {
  static const Axis kAxis{"",
                          {[](Recipe& to) { ComputeAsTriton(LseBase::kE, to); },
                           [](Recipe& to) { ComputeAsTriton(LseBase::kTwo, to); }}};
  return kAxis;
}

const Axis& TritonFp8() {
  static const Axis kAxis{"", {WidenFp8AsTriton}};
  return kAxis;
}

Axis Plans() {
  constexpr int kOneTile = 0;  // As a granule.
  Axis axis{"split_plan", {}};
  const auto add = [&](const Recipe& plan) {
    axis.values.emplace_back([plan](Recipe& to) {
      to.split_plan = plan.split_plan;
      to.split_count = plan.split_count;
      to.split_length = plan.split_length;
      to.split_granule = plan.split_granule == kOneTile ? to.tile : plan.split_granule;
      to.split_overhead = plan.split_overhead;
      to.split_overhead_min_rows = plan.split_overhead_min_rows;
      to.split_rows = plan.split_rows;
      to.split_tail = plan.split_tail;
    });
  };
  using enum SplitPlan;
  for (const SplitPlan plan : {kNone, kBalanced, kWaves, kRoundRobin}) add({.split_plan = plan});
  for (const int rows : {64, 128}) add({.split_plan = kSegments, .split_rows = rows});
  for (const int rows : {64, 128, 192}) add({.split_plan = kDynamic, .split_rows = rows});
  for (const int overhead : {5, 0}) {
    for (const int rows : {64, 16}) {
      for (const int granule : {64, kOneTile}) {
        add({.split_plan = kPacked,
             .split_granule = granule,
             .split_overhead = overhead,
             .split_rows = rows});
      }
    }
  }
  for (const int length : {32, 64, 128, 192, 256, 384, 512, 1024, 2048, 4096}) {
    add({.split_plan = kChunks, .split_length = length});
  }
  for (const int count : {2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128}) {
    add({.split_plan = kEven, .split_count = count});
    add({.split_plan = kEven, .split_count = count, .split_granule = kOneTile});
    add({.split_plan = kRoundRobin, .split_count = count});
  }
  return axis;
}

Move MoveOf(std::initializer_list<std::string_view> names) {
  Move move;
  for (const std::string_view name : names) {
    move.push_back(name == "triton"       ? &TritonSteps()
                   : name == "triton-fp8" ? &TritonFp8()
                                          : &AxisNamed(name));
  }
  return move;
}

std::vector<Move> Moves(std::initializer_list<std::initializer_list<std::string_view>> lists) {
  std::vector<Move> moves;
  for (const auto& names : lists) moves.push_back(MoveOf(names));
  return moves;
}

}  // namespace

const std::vector<Axis>& Axes() {
  using enum ValueType;
  static const std::vector<Axis> kAxes = {
      Over("matrix_unit", &Recipe::matrix_unit),
      Over("operand_type", &Recipe::operand_type, {kSame, kFp16, kBf16, kFp32}),
      Over("cache_scale", &Recipe::cache_scale),
      Tiles(),
      Over("tile_origin", &Recipe::tile_origin),
      Over("compact_lists", &Recipe::compact_lists),
      Traversals(),
      Over("score_order", &Recipe::score_order),
      Over("odd_tile_start", &Recipe::odd_tile_start, {0, 256}),
      Over("score_parts", &Recipe::score_parts, {1, 2, 4}),
      Over("interleave_scores", &Recipe::interleave_scores),
      Over("interleave_values", &Recipe::interleave_values),
      Over("accumulation", &Recipe::accumulation),
      Over("own_keys_chained", &Recipe::own_keys_chained),
      Over("flush_subnormals", &Recipe::flush_subnormals),
      Over("score_scale", &Recipe::score_scale),
      Over("scale_product", &Recipe::scale_product),
      Over("scale_order", &Recipe::scale_order),
      Over("weight_exponent", &Recipe::weight_exponent),
      Over("last_tile_unfused", &Recipe::last_tile_unfused),
      Over("rescale_exponent", &Recipe::rescale_exponent,
           {Exponent::kDifference, Exponent::kUnfused, Exponent::kFused}),
      Over("exp", &Recipe::exp),
      Over("tanh", &Recipe::tanh),
      Over("cap_form", &Recipe::cap_form),
      Over("rescale_threshold", &Recipe::rescale_threshold, {0, 4, 6, 8}),
      Over("weight_type", &Recipe::weight_type, {kSame, kFp32, kFp16, kBf16, kE4m3}),
      Over("weight_rounding", &Recipe::weight_rounding),
      Over("weight_scale", &Recipe::weight_scale, {1, 256, 448, 128, 240}),
      Over("weight_offset", &Recipe::weight_offset, {0, 8}),
      Over("sum_rounded", &Recipe::sum_rounded),
      Over("sum_terms", &Recipe::sum_terms),
      Over("sum_update", &Recipe::sum_update),
      Over("sum_each_tile", &Recipe::sum_each_tile),
      SumGroups(),
      TritonLayouts(),
      LaneLayouts(),
      Over("lane_order", &Recipe::lane_order),
      Over("group_order", &Recipe::group_order),
      Over("division", &Recipe::division),
      Over("log", &Recipe::log),
      Over("lse_form", &Recipe::lse_form),
      Over("output_rounding", &Recipe::output_rounding),
      Plans(),
      Over("split_granule", &Recipe::split_granule, {1, 16, 32, 64, 128, 256}),
      Over("partial_type", &Recipe::partial_type, {kFp32, kSame}),
      Over("normalized_partials", &Recipe::normalized_partials),
      Over("merge", &Recipe::merge),
      Over("merge_base", &Recipe::merge_base),
      Over("merge_exp", &Recipe::merge_exp),
      Over("merge_log", &Recipe::merge_log),
      Over("merge_lanes", &Recipe::merge_lanes, {1, 32, 16, 8, 4}),  // Likeliest first.
      Over("merge_warps", &Recipe::merge_warps, {4, 1, 2, 8}),
      Over("merge_fusion", &Recipe::merge_fusion),
      Over("merge_division", &Recipe::merge_division),
      Over("merge_rounding", &Recipe::merge_rounding),
      Over("sink", &Recipe::sink),
      Over("sink_exponent", &Recipe::sink_exponent),
      Over("empty_output", &Recipe::empty_output),
      Over("empty_lse", &Recipe::empty_lse)};
  return kAxes;
}

const Axis& AxisNamed(std::string_view name) {
  const auto axis = std::ranges::find(Axes(), name, &Axis::name);
  if (axis == Axes().end()) throw std::logic_error(Text("no axis is named {}", name));
  return *axis;
}

const std::vector<Stage>& Stages() {
  using enum Focus;
  static const std::vector<Stage> kStages = {
      {kScores,
       Moves({{"matrix_unit", "score_order", "score_parts", "interleave_scores"},
              {"operand_type"},
              {"triton-fp8", "score_order"}}),
       {}},
      {kStructure,
       Moves({{"cache_scale"},
              {"weight_type", "weight_rounding", "sum_rounded"},
              {"split_plan"},
              {"tile", "traversal"},
              {"tile_origin"},
              {"split_granule"},
              {"partial_type", "normalized_partials", "merge"},
              {"rescale_threshold"},
              {"weight_type", "weight_scale"},
              {"weight_offset", "weight_scale"},
              {"output_rounding", "merge_rounding"}}),
       Moves({{"split_plan", "partial_type"},
              {"tile", "traversal", "rescale_threshold"},
              {"split_plan", "traversal"},
              {"split_plan", "tile"},
              {"tile", "tile_origin"}})},
      {kExponent,
       Moves({{"triton"},
              {"score_scale", "weight_exponent", "exp"},
              {"exp", "scale_product", "rescale_exponent"},
              {"weight_exponent", "last_tile_unfused"},
              {"scale_order"},
              {"merge_base", "lse_form", "normalized_partials"},
              {"merge"}}),
       Moves({{"score_scale", "weight_exponent", "exp", "scale_product", "rescale_exponent"},
              {"split_plan"},
              {"tile", "traversal"}})},
      {kDivision, Moves({{"division", "output_rounding"}, {"log", "lse_form"}, {"merge_base"}}),
       Moves({{"log", "lse_form", "merge_base", "normalized_partials"}})},
      {kMerge,
       Moves({{"merge", "merge_base", "normalized_partials"},
              {"merge_exp", "merge_fusion"},
              {"merge_log", "merge_division"},
              {"merge_lanes"},
              {"merge_warps", "merge_fusion"},
              {"log", "lse_form"},
              {"exp", "division"},
              {"split_plan"}}),
       Moves({{"merge", "merge_base", "merge_exp", "normalized_partials"},
              {"merge", "merge_lanes", "merge_division", "merge_fusion"},
              {"merge_exp", "merge_log", "merge_lanes"},
              {"log", "lse_form", "merge_log"}})},
      {kSum,
       Moves({{"sum_warps"},
              {"exp", "division"},
              {"sum_terms", "sum_rounded"},
              {"sum_lanes", "lane_order"},
              {"sum_group", "group_order", "sum_each_tile"},
              {"sum_update", "sum_terms"},
              {"log", "lse_form"}}),
       Moves({{"sum_terms", "sum_update", "sum_each_tile", "sum_group"},
              {"sum_terms", "sum_lanes", "lane_order", "sum_group"},
              {"tile", "traversal"}})},
      {kAccumulation,
       Moves({{"accumulation", "interleave_values"},
              {"accumulation", "own_keys_chained"},
              {"exp", "rescale_exponent"},
              {"traversal"},
              {"weight_type", "matrix_unit"}}),
       Moves({{"tile", "traversal", "accumulation"}, {"split_plan"}})},
      {kEdges,
       Moves({{"flush_subnormals", "exp", "merge_exp"}, {"empty_output", "empty_lse"}}),
       {}},
      {kSinks,
       Moves({{"sink", "sink_exponent"},
              {"sink", "partial_type", "normalized_partials", "merge"},
              {"merge_base", "merge_exp"},
              {"merge_log", "merge_division"},
              {"merge_fusion", "merge_lanes"}}),
       Moves({{"merge", "merge_base", "merge_exp", "merge_log", "normalized_partials"}})},
      {kAny, Moves({{"compact_lists"}, {"tanh", "cap_form"}, {"empty_output"}}), {}}};
  return kStages;
}

std::vector<Recipe> Candidates(const Recipe& from, const Move& move) {
  std::vector<Recipe> reached = {from};
  for (const Axis* axis : move) {
    // Those that change the fewest fields come first, and so win ties.
    const size_t before = reached.size();
    for (const Change& change : axis->values) {
      for (size_t i = 0; i < before; ++i) {
        Recipe changed = reached[i];
        change(changed);
        if (std::ranges::find(reached, changed) == reached.end()) reached.push_back(changed);
      }
    }
  }
  std::erase_if(reached,
                [&](const Recipe& recipe) { return recipe == from || Contradiction(recipe); });
  return reached;
}

}  // namespace lastbit
