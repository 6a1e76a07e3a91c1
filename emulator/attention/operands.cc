#include "emulator/attention/operands.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "numerics/convert.h"

namespace lastbit {
namespace {

// The scale of the leading `width` elements of some heads' rows, if they all have the same one.
std::optional<float> SingleScale(const RowSource& source, int width, int first_head, int heads) {
  std::optional<float> scale;
  for (const RowPart& part : source.parts) {
    if (width <= 0) break;
    if (part.group_scales && !part.HasScalesFor(ScaleReach::kHead)) return std::nullopt;
    for (int head = first_head; head < first_head + heads; ++head) {
      if (scale.value_or(part.ScaleOfRow(head)) != part.ScaleOfRow(head)) return std::nullopt;
      scale = part.ScaleOfRow(head);
    }
    width -= part.width;
  }
  return scale;
}

// Weights that carry a value's scale cannot be summed, and must be neither fp8 nor flushed.
bool CanFoldTokenScales(const AttentionProblem& problem, const Recipe& recipe,
                        const Format& weights) {
  return problem.keys.parts.front().HasScalesFor(ScaleReach::kRow) &&
         problem.values.parts.front().HasScalesFor(ScaleReach::kRow) &&
         recipe.cache_scale >= CacheScale::kFolded && weights.Bits() > 8 && !recipe.sum_rounded &&
         recipe.sum_terms != SumTerms::kMatrixUnit && recipe.matrix_unit != MatrixUnit::kCdna2;
}

const Format& Wider(const Format& a, const Format& b) { return b.Bits() > a.Bits() ? b : a; }

// Narrow operands are widened if the unit cannot take them, and fp32 bypasses it.
Instruction InstructionFor(MatrixUnit unit, const Format& operands) {
  if (operands == kFp32) return {MatrixUnit::kIeee, kFp32};
  return {unit, HasInstruction(unit, operands) ? operands : kFp16};
}

void Interleave(std::span<float> row) {
  for (size_t first = 0; first < row.size(); first += 32) {
    const auto count = static_cast<int>(std::min<size_t>(row.size() - first, 32));
    std::array<float, 32> run;
    for (int k = 0; k < count; ++k) run[InterleavedIndex(k)] = row[first + k];
    const int early = EarlyProducts(count);
    std::copy_n(run.begin(), early, &row[first]);
    std::copy_n(run.begin() + 16, count - early, row.data() + first + early);
  }
}

}  // namespace

OperandPlan::OperandPlan(const AttentionProblem& problem, const Recipe& recipe, int kv_head)
    : dequantized(Wider(problem.query_format, FormatOf(recipe.operand_type, problem.query_format))),
      form(recipe.cache_scale == CacheScale::kRoundedScale ? Dequantization::kRoundedScale
                                                           : Dequantization::kRounded) {
  weights = FormatOf(recipe.weight_type, dequantized);
  const int group = problem.heads / problem.kv_heads;
  const auto of_queries = SingleScale(problem.queries, problem.qk_width, kv_head * group, group);
  const auto of_keys = SingleScale(problem.keys, problem.qk_width, kv_head, 1);
  const auto of_values = SingleScale(problem.values, problem.value_width, kv_head, 1);
  const bool rounds = recipe.cache_scale <= CacheScale::kRoundedScale && dequantized.Bits() == 16;
  const bool scaled = problem.keys.IsScaled() || problem.values.IsScaled();
  folds_query_scale = of_queries.has_value();
  folds_cache_scale =
      of_keys && of_values && (!scaled || (!rounds && recipe.cache_scale != CacheScale::kFp32));
  folded.queries = of_queries.value_or(1.0F);
  if (folds_cache_scale) {
    folded.keys = of_keys.value_or(1.0F);
    value_scale = of_values.value_or(1.0F);
  } else if (CanFoldTokenScales(problem, recipe, weights)) {
    folds_cache_scale = folds_token_scales = true;
    folded.applied = recipe.scale_order == ScaleOrder::kInTurn;
  } else if (!rounds) {
    form = Dequantization::kExact;
  }

  score_scale = folded.queries * folded.keys;

  Format operands = folds_query_scale && form != Dequantization::kExact ? dequantized : kFp32;
  for (const RowSource* source : {&problem.keys, &problem.values}) {
    for (const RowPart& part : source->parts) operands = Wider(operands, part.format);
  }
  scores = InstructionFor(recipe.matrix_unit, operands);
  values = InstructionFor(recipe.matrix_unit, Wider(operands, weights));
}

Array<float> ReadQueries(const AttentionProblem& problem, const Recipe& recipe,
                         const OperandPlan& plan, const RowTile& tile) {
  Array<float> queries(static_cast<size_t>(problem.qk_width) * kTileRows);
  std::vector<float> row(problem.qk_width);
  for (int lane = 0; lane < tile.size; ++lane) {
    if (tile.visible[lane] == 0) continue;
    if (plan.folds_query_scale) {
      problem.queries.ReadElements(tile.rows[lane], row);
    } else {
      problem.queries.ReadOperands(tile.rows[lane], Dequantization::kExact, kFp32, row);
    }
    if (recipe.interleave_scores) Interleave(row);
    for (size_t k = 0; k < row.size(); ++k) queries[k * kTileRows + lane] = row[k];
  }
  return queries;
}

void KeyTile::ScaleByKey(std::span<const float> scales, std::span<float> lanes) {
  for (size_t i = 0; i < scales.size() * kTileRows; ++i) lanes[i] *= scales[i / kTileRows];
}

void KeyTile::Read(const AttentionProblem& problem, const Recipe& recipe, const OperandPlan& plan,
                   const RowTile& tile, int64_t first, int count) {
  const int block =
      InterleavesValues(recipe) ? 32 : InstructionLength(plan.values.unit, plan.values.operands);
  depth_ = (count + block - 1) / block * block;
  shared_ = !recipe.interleave_scores && !InterleavesValues(recipe) &&
            problem.keys.parts.front().tensor == problem.values.parts.front().tensor;
  value_stride_ = shared_ ? problem.qk_width : problem.value_width;
  const size_t key_width = problem.qk_width;
  const size_t value_width = problem.value_width;
  keys_.resize(std::max(keys_.size(), depth_ * key_width));
  if (!shared_) values_.resize(std::max(values_.size(), depth_ * value_width));
  present_.assign(count, 0);
  key_scales_.assign(plan.folds_token_scales ? count : 0, 1);
  value_scales_ = key_scales_;
  finite_ = true;

  for (int index = 0; index < depth_; ++index) {
    const int64_t row = index < count ? KeyRow(problem, tile, first + index) : kNoKey;
    const auto read = [&](const RowSource& source, std::span<float> out) {
      if (row == kNoKey) return std::fill(out.begin(), out.end(), 0.0F);
      PrefetchAhead(problem, tile, source, first + index);
      if (plan.folds_cache_scale) {
        source.ReadElements(row, out);
      } else {
        source.ReadOperands(row, plan.form, plan.dequantized, out);
      }
      finite_ &= std::isfinite(LargestMagnitude(out));
    };
    if (row != kNoKey) present_[index] = 1;
    if (row != kNoKey && plan.folds_token_scales) {
      key_scales_[index] = problem.keys.parts.front().ScaleOfRow(row);
      if (plan.folded.applied) {
        key_scales_[index] *= static_cast<float>(problem.score.scale) * plan.folded.queries;
      }
      value_scales_[index] = problem.values.parts.front().ScaleOfRow(row);
      finite_ &= std::isfinite(key_scales_[index]) && std::isfinite(value_scales_[index]);
    }
    const std::span<float> key(&keys_[index * key_width], key_width);
    read(problem.keys, key);
    if (recipe.interleave_scores) Interleave(key);
    if (shared_) continue;
    const size_t place = InterleavesValues(recipe) ? InterleavedIndex(index) : index;
    read(problem.values, {&values_[place * value_width], value_width});
  }
}

}  // namespace lastbit
