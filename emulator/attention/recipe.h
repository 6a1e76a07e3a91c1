// The order of a kernel's arithmetic. docs/recipes.md describes every field.
//
// S is a raw dot product, c is sm_scale * log2(e), m the running maximum, a the factor that
// rescales earlier tiles, p a weight, l the sum of the weights and O the unnormalised output.
#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "emulator/attention/problem.h"
#include "emulator/attention/query_form.h"
#include "numerics/matrix_unit.h"

namespace lastbit {

// `kSame` is the type that the kernel already has at that place: the query's for operands, the
// operands' for weights and the output's for partial results.
enum class ValueType { kSame, kFp32, kBf16, kFp16, kE4m3, kE4m3Fnuz, kE5m2, kE5m2Fnuz };
constexpr auto NamesOf(ValueType) {
  return Names("same", "fp32", "bf16", "fp16", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz");
}
const Format& FormatOf(ValueType type, const Format& same);

// What becomes of a cache's scales.
enum class CacheScale {
  kRounded,       // The operand is r(x * s).
  kRoundedScale,  // r(x * r(s))
  kFp32,          // x * s in fp32, which no matrix unit takes.
  kFolded,        // The operand is x, and s goes into c and the output: (O / l) * s.
  kFoldedEarly,   // The same, but O * (s / l).
};
constexpr auto NamesOf(CacheScale) {
  return Names("rounded", "rounded-scale", "fp32", "folded", "folded-early");
}

enum class Traversal {
  kForward,
  kBackward,
  kPaired,        // Forward in pairs. The right half of O takes the second tile of a pair first.
  kPairedDirect,  // The same, but that half's factor is one exp instead of the product of two.
};
constexpr auto NamesOf(Traversal) {
  return Names("forward", "backward", "paired", "paired-direct");
}

// Where the first tile begins.
enum class TileOrigin {
  kSplit,
  kWindow,   // At the first key that a block of `split_rows` rows sees.
  kOwnKeys,  // At the split's start, and anew at the first of the queries' own keys.
};
constexpr auto NamesOf(TileOrigin) { return Names("split", "window", "own-keys"); }

enum class ScoreOrder { kLatentFirst, kRopeFirst, kSeparate };
constexpr auto NamesOf(ScoreOrder) { return Names("latent-first", "rope-first", "separate"); }

// The scores of which m is the maximum.
enum class ScoreScale {
  kRaw,               // S
  kNatural,           // S * sm_scale
  kBase2,             // S * c
  kNaturalThenBase2,  // (S * sm_scale) * log2(e)
};
constexpr auto NamesOf(ScoreScale) { return Names("raw", "natural", "base2", "natural-base2"); }

// How c is made.
enum class ScaleProduct {
  kFp32,       // fp32(sm_scale) * fp32(log2 e)
  kFp64,       // fp32(sm_scale) * log2 e, rounded once.
  kUnrounded,  // sm_scale * log2 e, rounded once.
  kFp32Log2e,  // sm_scale * fp32(log2 e), rounded once.
};
constexpr auto NamesOf(ScaleProduct) { return Names("fp32", "fp64", "unrounded", "fp32-log2e"); }

// How c takes in the folded scales of queries and keys.
enum class ScaleOrder {
  kTogether,  // c * (q * k)
  kInTurn,    // (c * q) * k
};
constexpr auto NamesOf(ScaleOrder) { return Names("together", "in-turn"); }

// The argument of exp for a score x, k being what is left of the scale.
enum class Exponent {
  kDifference,       // (x - m) * k
  kUnfused,          // x * k - m * k
  kFused,            // fma(x, k, -m * k). If k is 1, the product that made x is fused instead.
  kFusedDifference,  // (x - m) * k, with the product that made x fused into the difference.
};
constexpr auto NamesOf(Exponent) {
  return Names("difference", "unfused", "fused", "fused-difference");
}

// The `kExact` functions are correctly rounded.
enum class ExpFunction { kEx2Ftz, kEx2, kExpf, kExactExp2, kExactExp };
constexpr auto NamesOf(ExpFunction) {
  return Names("ex2-ftz", "ex2", "expf", "exact-exp2", "exact-exp");
}

// For a soft cap.
enum class TanhFunction {
  kExact,
  kExp,      // 1 - 2 / (e^2y + 1)
  kSigmoid,  // 2 / (1 + e^-2y) - 1
  kChopped,  // To 11 fraction bits: as far off as PTX lets tanh.approx be.
  kApprox,   // tanh.approx
};
constexpr auto NamesOf(TanhFunction) {
  return Names("exact", "exp", "sigmoid", "chopped", "approx");
}

enum class CapForm {
  kRatio,       // cap * tanh(S * (sm_scale / cap))
  kRcp,         // cap * tanh((S * sm_scale) * rcp.approx(cap))
  kReciprocal,  // The same, with the correctly rounded 1 / cap.
  kFolded,      // tanh(S * (sm_scale / cap)) stands in for S, and the cap for sm_scale.
};
constexpr auto NamesOf(CapForm) { return Names("ratio", "rcp", "reciprocal", "folded"); }

// `kLogfOrLog2f` is whichever has the base that is wanted.
enum class LogFunction { kLg2, kLogf, kLog2f, kExactLog2, kExactLog, kLogfOrLog2f };
constexpr auto NamesOf(LogFunction) {
  return Names("lg2", "logf", "log2f", "exact-log2", "exact-log", "logf-or-log2f");
}

enum class Division {
  kRcp,         // Times the special-function unit's reciprocal.
  kReciprocal,  // Times the correctly rounded reciprocal.
  kDivide,
  kDivFull,  // As kRcp, but a denominator near either end of the range is scaled first.
};
constexpr auto NamesOf(Division) { return Names("rcp", "reciprocal", "divide", "div-full"); }

// The terms that a lane adds to its sum.
enum class SumTerms {
  kSingles,
  kPairs,       // p0 + p1
  kMatrixUnit,  // A product of the rounded weights with ones, in place of lanes.
};
constexpr auto NamesOf(SumTerms) { return Names("singles", "pairs", "matrix-unit"); }

// With t the sum of a tile's terms.
enum class SumUpdate {
  kFused,         // fma(l, a, t)
  kUnfused,       // l * a + t
  kRunning,       // l * a, and then each term in turn.
  kRunningFused,  // The same, with the first term fused.
};
constexpr auto NamesOf(SumUpdate) { return Names("fused", "unfused", "running", "running-fused"); }

// A butterfly with rising or falling distances (xor 1, 2 or xor 2, 1), or one after another.
enum class Reduction { kRising, kFalling, kSequential };
constexpr auto NamesOf(Reduction) { return Names("rising", "falling", "sequential"); }

// With T a tile's own product of weights and values.
enum class Accumulation {
  kChained,      // O * a is the matrix unit's c.
  kUnfused,      // O * a + T
  kFused,        // fma(O, a, T)
  kFusedFinish,  // The same, but the last tile also normalises: fma(T, 1 / l, O * (a / l)).
};
constexpr auto NamesOf(Accumulation) {
  return Names("chained", "unfused", "fused", "fused-finish");
}

// How O follows a rising maximum.
enum class Rescaling {
  kMultiply,     // O * a
  kExponentAdd,  // An integer is added to its bits: see exponent_rescale.h.
};
constexpr auto NamesOf(Rescaling) { return Names("multiply", "exponent-add"); }

// How m and log l, each times its factor into the LSE's base, are added.
enum class LseForm {
  kUnfused,
  kFusedMax,
  kFusedLog,
  kDividedMax,         // m / log2(e) in place of m * ln 2.
  kBase2,              // Added in base 2, and then converted.
  kBase2FusedMax,      // Likewise.
  kFusedMaxFromBase2,  // As kFusedMax, but m's natural factor is that of base 2 times ln 2.
  kDivided,            // As kDividedMax, and a merged LSE is divided by log2(e) too.
};
constexpr auto NamesOf(LseForm) {
  return Names("unfused", "fused-max", "fused-log", "divided-max", "base2", "base2-fused-max",
               "fused-max-from-base2", "divided");
}

enum class SplitPlan {
  kNone,
  kEven,        // A given number of equal ranges.
  kChunks,      // Ranges of a given length.
  kRoundRobin,  // Tiles dealt out in turn.
  kBalanced,    // Ranges of one length, chosen from the whole batch's load.
  kPacked,      // Requests packed in order into equal budgets, one a processor.
  kCapped,      // Equal ranges, as many as length and idle processors allow.
  kWaves,       // Equal ranges, as few as nearly fill whole waves of blocks.
  kDynamic,   // Each block of rows cuts the tiles that it sees into its request's share of ranges.
  kSegments,  // A power of two of equal ranges, enough to fill the processors several times.
  kCosted,    // Blocks of rows and keys, dealt out in order by an estimate of their time.
};
constexpr auto NamesOf(SplitPlan) {
  return Names("none", "even", "chunks", "round-robin", "balanced", "packed", "capped", "waves",
               "dynamic", "segments", "costed");
}

enum class Merge {
  kOnline,     // One part at a time against a running maximum, then one division.
  kGlobalMax,  // Weights against the largest LSE, then one division.
  kGlobalLse,  // Weights against the merged LSE, and no division.
  kPairwise,   // One part at a time, normalised and stored after each.
  kShares,     // Weights against the largest LSE, each divided by their sum.
  kTritonSum,  // As kGlobalMax, with both sums in the order of tl.sum on `merge_warps` warps.
};
constexpr auto NamesOf(Merge) {
  return Names("online", "global-max", "global-lse", "pairwise", "shares", "triton-sum");
}

// Which product of o * f1 + part * f2 is fused into the sum.
enum class MergeFusion { kOld, kNew, kNone };
constexpr auto NamesOf(MergeFusion) { return Names("old", "new", "none"); }

enum class SinkStage {
  kDenominator,    // Added to l, or to the merged LSE.
  kMerge,          // One last part of the merge, even in a row that is not split.
  kAfterRounding,  // Applied to the rounded output, which is rounded again.
  kStart,          // The first split starts with the sink as m, and with l = 1.
  kFirstSplit,     // Added to the l of the first split.
  kMergeSum,       // Added to the sum of an online merge, even in a row that is not split.
  kMaximum,        // Joins m at the end, so that O and l are rescaled once more.
};
constexpr auto NamesOf(SinkStage) {
  return Names("denominator", "merge", "after-rounding", "start", "first-split", "merge-sum",
               "maximum");
}

// With `kZeroOrNan` the replay has zeros, and NaN matches them.
enum class EmptyOutput { kZero, kNan, kZeroOrNan };
constexpr auto NamesOf(EmptyOutput) { return Names("zero", "nan", "zero-or-nan"); }

enum class EmptyLse { kMinusInfinity, kPlusInfinity, kZero };
constexpr auto NamesOf(EmptyLse) { return Names("-inf", "+inf", "zero"); }

// The defaults are a plain Hopper kernel that does not split.
struct Recipe {
  // Operands and the two products.
  MatrixUnit matrix_unit = MatrixUnit::kHopperMma;
  QueryForm query = {};
  ValueType operand_type = ValueType::kSame;
  CacheScale cache_scale = CacheScale::kRounded;
  int tile = 64;
  TileOrigin tile_origin = TileOrigin::kSplit;
  bool compact_lists = false;  // The holes of a top-k list are closed first.
  Traversal traversal = Traversal::kForward;
  ScoreOrder score_order = ScoreOrder::kLatentFirst;
  int odd_tile_start = 0;  // The element at which every second tile's dot products start.
  int score_parts = 1;     // Equal ranges of a dot product, summed apart and added in order.
  // Of every 32 products, those with k mod 4 < 2 come first.
  bool interleave_scores = false;
  bool interleave_values = false;
  Accumulation accumulation = Accumulation::kChained;
  bool own_keys_chained = false;  // With kOwnKeys, their tiles are chained in any case.
  bool flush_subnormals = false;  // In the fp32 arithmetic outside the matrix unit.

  // From scores to weights.
  ScoreScale score_scale = ScoreScale::kBase2;
  ScaleProduct scale_product = ScaleProduct::kFp32;
  ScaleOrder scale_order = ScaleOrder::kTogether;
  Exponent weight_exponent = Exponent::kFused;
  bool last_tile_unfused = false;  // The mask of a short tile keeps x out of the difference.
  Exponent rescale_exponent = Exponent::kDifference;
  ExpFunction exp = ExpFunction::kEx2Ftz;
  TanhFunction tanh = TanhFunction::kExact;
  CapForm cap_form = CapForm::kRatio;
  float mask_score = -INFINITY;  // Stands in for S.
  float initial_max = -INFINITY;
  Rescaling rescale = Rescaling::kMultiply;
  float rescale_threshold = 0;  // m stays unless it would rise by more, in powers of two.
  float max_headroom = 0;       // m lies this many powers of two above the largest score.
  int exp_degree = 0;  // If not 0, weights come from a polynomial of this degree, and not `exp`.
  ValueType weight_type = ValueType::kSame;
  Rounding weight_rounding = Rounding::kNearestEven;
  float weight_scale = 1;  // Weights are multiplied by this before they are rounded.
  int weight_offset = 0;   // Added to the argument of exp2, so that l includes it too.

  // The row sum. A tile is cut into groups, whose keys are dealt out to lanes in runs.
  bool sum_rounded = false;
  SumTerms sum_terms = SumTerms::kSingles;
  SumUpdate sum_update = SumUpdate::kFused;
  bool sum_each_tile = false;  // Lanes and groups are added in every tile, and not at the end.
  int sum_group = 0;           // 0 is the whole tile.
  int sum_warps = 0;           // Groups are dealt out to this many warps; 0 is one for each.
  int sum_lanes = 4;
  int sum_run = 2;
  Reduction lane_order = Reduction::kRising;
  Reduction group_order = Reduction::kSequential;

  // The end of a split.
  Division division = Division::kRcp;
  LogFunction log = LogFunction::kLg2;
  LseForm lse_form = LseForm::kUnfused;
  Rounding output_rounding = Rounding::kNearestEven;

  // Splits. The case's num_kv_splits and processor_count outrank the counts here.
  SplitPlan split_plan = SplitPlan::kNone;
  int split_count = 0;  // 0 leaves the choice to the plan.
  int split_length = 0;
  int split_granule = 1;
  int split_overhead = 0;
  int split_overhead_min_rows = 0;  // There is no overhead unless a request has this many rows.
  int split_empty_granules = 1;     // What a request without keys costs, besides the overhead.
  int split_tail = 0;               // A last range no longer than this joins the one before.
  int split_rows = 64;
  bool split_lists_alike = false;     // The top-k lists of a request's tokens share one plan.
  bool split_by_query_count = false;  // Requests with equally many queries are a call apart.
  int processor_count = 132;

  // The merge.
  ValueType partial_type = ValueType::kFp32;
  bool normalized_partials = true;  // Otherwise a split hands on O, m and l.
  Merge merge = Merge::kOnline;
  int merge_online_up_to = 0;  // This many parts or fewer are merged online whatever `merge` is.
  int merge_group = 0;  // If not 0, runs of this many parts are merged first, and stored again.
  LseBase merge_base = LseBase::kTwo;
  ExpFunction merge_exp = ExpFunction::kEx2Ftz;
  LogFunction merge_log = LogFunction::kLg2;
  int merge_lanes = 1;
  int merge_warps = 4;
  MergeFusion merge_fusion = MergeFusion::kOld;
  Division merge_division = Division::kRcp;
  Rounding merge_rounding = Rounding::kNearestEven;

  SinkStage sink = SinkStage::kDenominator;
  Exponent sink_exponent = Exponent::kUnfused;  // Where the sink is added to l.
  EmptyOutput empty_output = EmptyOutput::kZero;
  EmptyLse empty_lse = EmptyLse::kMinusInfinity;

  bool IsPaired() const {
    return traversal == Traversal::kPaired || traversal == Traversal::kPairedDirect;
  }

  bool operator==(const Recipe&) const = default;
};

// Calls `visit(key, field)` with each field's name in a profile. `R` is Recipe or const Recipe.
template <class R, class Visit>
void ForEachField(R& recipe, Visit&& visit) {
  visit("matrix_unit", recipe.matrix_unit);
  ForEachQueryField(recipe.query, visit);
  visit("operand_type", recipe.operand_type);
  visit("cache_scale", recipe.cache_scale);
  visit("tile", recipe.tile);
  visit("tile_origin", recipe.tile_origin);
  visit("compact_lists", recipe.compact_lists);
  visit("traversal", recipe.traversal);
  visit("score_order", recipe.score_order);
  visit("odd_tile_start", recipe.odd_tile_start);
  visit("score_parts", recipe.score_parts);
  visit("interleave_scores", recipe.interleave_scores);
  visit("interleave_values", recipe.interleave_values);
  visit("accumulation", recipe.accumulation);
  visit("own_keys_chained", recipe.own_keys_chained);
  visit("flush_subnormals", recipe.flush_subnormals);
  visit("score_scale", recipe.score_scale);
  visit("scale_product", recipe.scale_product);
  visit("scale_order", recipe.scale_order);
  visit("weight_exponent", recipe.weight_exponent);
  visit("last_tile_unfused", recipe.last_tile_unfused);
  visit("rescale_exponent", recipe.rescale_exponent);
  visit("exp", recipe.exp);
  visit("tanh", recipe.tanh);
  visit("cap_form", recipe.cap_form);
  visit("mask_score", recipe.mask_score);
  visit("initial_max", recipe.initial_max);
  visit("rescale", recipe.rescale);
  visit("rescale_threshold", recipe.rescale_threshold);
  visit("max_headroom", recipe.max_headroom);
  visit("exp_degree", recipe.exp_degree);
  visit("weight_type", recipe.weight_type);
  visit("weight_rounding", recipe.weight_rounding);
  visit("weight_scale", recipe.weight_scale);
  visit("weight_offset", recipe.weight_offset);
  visit("sum_rounded", recipe.sum_rounded);
  visit("sum_terms", recipe.sum_terms);
  visit("sum_update", recipe.sum_update);
  visit("sum_each_tile", recipe.sum_each_tile);
  visit("sum_group", recipe.sum_group);
  visit("sum_warps", recipe.sum_warps);
  visit("sum_lanes", recipe.sum_lanes);
  visit("sum_run", recipe.sum_run);
  visit("lane_order", recipe.lane_order);
  visit("group_order", recipe.group_order);
  visit("division", recipe.division);
  visit("log", recipe.log);
  visit("lse_form", recipe.lse_form);
  visit("output_rounding", recipe.output_rounding);
  visit("split_plan", recipe.split_plan);
  visit("split_count", recipe.split_count);
  visit("split_length", recipe.split_length);
  visit("split_granule", recipe.split_granule);
  visit("split_overhead", recipe.split_overhead);
  visit("split_overhead_min_rows", recipe.split_overhead_min_rows);
  visit("split_empty_granules", recipe.split_empty_granules);
  visit("split_tail", recipe.split_tail);
  visit("split_rows", recipe.split_rows);
  visit("split_lists_alike", recipe.split_lists_alike);
  visit("split_by_query_count", recipe.split_by_query_count);
  visit("processor_count", recipe.processor_count);
  visit("partial_type", recipe.partial_type);
  visit("normalized_partials", recipe.normalized_partials);
  visit("merge", recipe.merge);
  visit("merge_online_up_to", recipe.merge_online_up_to);
  visit("merge_group", recipe.merge_group);
  visit("merge_base", recipe.merge_base);
  visit("merge_exp", recipe.merge_exp);
  visit("merge_log", recipe.merge_log);
  visit("merge_lanes", recipe.merge_lanes);
  visit("merge_warps", recipe.merge_warps);
  visit("merge_fusion", recipe.merge_fusion);
  visit("merge_division", recipe.merge_division);
  visit("merge_rounding", recipe.merge_rounding);
  visit("sink", recipe.sink);
  visit("sink_exponent", recipe.sink_exponent);
  visit("empty_output", recipe.empty_output);
  visit("empty_lse", recipe.empty_lse);
}

// In what way its fields contradict each other, if they do.
std::optional<std::string> Contradiction(const Recipe& recipe);

// Refuses values out of range, and fields that contradict each other.
void Validate(const Recipe& recipe);

}  // namespace lastbit
