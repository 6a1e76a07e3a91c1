#include "emulator/attention/online_softmax.h"

#include <algorithm>
#include <utility>

#include "numerics/convert.h"

namespace lastbit {
namespace {

// One tile on its way from keys to weights.
struct Stage {
  KeyTile keys;
  Array<float> weights;  // Scores and then unrounded weights, laid out [key][kTileRows].
  Array<float> rounded;  // Padded to the depth of `keys`.
  Lanes factor = {};     // a
  std::array<int, kTileRows> reached = {};  // Whether the tile starts before the row's limit.
};

// Kept from split to split, since short splits would spend their time allocating.
struct Workspace {
  std::array<Stage, 2> stages;
  Array<float> scratch;
};

class SplitReplay {
 public:
  SplitReplay(const ReplaySetting& setting, const RowTile& rows, const Array<float>& queries,
              const Split& split, Workspace& workspace)
      : setting_(setting),
        recipe_(setting.recipe),
        rows_(rows),
        queries_(queries),
        split_(split),
        end_(std::min(split.end, rows.length)),
        columns_(setting.problem.value_width),
        checks_operands_(setting.requires_finite),
        stages_(workspace.stages),
        scratch_(workspace.scratch),
        sums_(recipe_.IsPaired() ? 2 : 1,
              RowSum(recipe_, setting.operands.values, setting.multiply)) {}

  SplitState Run() {
    if (split_.begin >= end_) return {};
    state_.max = AllLanes(recipe_.initial_max);
    state_.out.resize(static_cast<size_t>(columns_) * kTileRows);
    if (recipe_.accumulation == Accumulation::kFusedFinish) state_.last_tile = state_.out;
    const int64_t tiles = (end_ - split_.begin + split_.stride - 1) / split_.stride;
    for (int64_t step = 0; step < tiles; step += recipe_.IsPaired() ? 2 : 1) {
      if (recipe_.IsPaired()) {
        AddPair(step);
      } else {
        AddTile(recipe_.traversal == Traversal::kBackward ? tiles - 1 - step : step);
      }
    }
    for (const RowSum& sum : sums_) {
      const Lanes total = sum.Total();
      for (int row = 0; row < kTileRows; ++row) state_.sum[row] += total[row];
    }
    if (SumsRounded()) {
      for (float& sum : state_.sum) sum /= recipe_.weight_scale;
    }
    return std::move(state_);
  }

 private:
  bool SumsRounded() const {
    return recipe_.sum_rounded || recipe_.sum_terms == SumTerms::kMatrixUnit;
  }

  // The dot products of `count` keys, over the elements [first, last).
  void AddScores(const Stage& stage, int count, int first, int last, float* scores) const {
    if (first >= last || count == 0) return;
    const Instruction& instruction = setting_.operands.scores;
    setting_.multiply(
        {instruction.unit, instruction.operands, &queries_[static_cast<size_t>(first) * kTileRows],
         stage.keys.Keys() + first, setting_.problem.qk_width, 1, last - first, count},
        scores);
  }

  void ComputeScores(Stage& stage, int count, bool odd) {
    const int width = setting_.problem.qk_width;
    const int rope = setting_.problem.latent_width;
    const bool separate = recipe_.score_order == ScoreOrder::kSeparate;
    int start = recipe_.score_order == ScoreOrder::kRopeFirst ? rope : 0;
    if (odd && !separate && recipe_.odd_tile_start > 0) start = recipe_.odd_tile_start;
    start = start < width ? start : 0;
    // Each part is a run of the elements, counted round from `start`.
    for (int part = 0, done = 0; part < recipe_.score_parts + (separate ? 1 : 0); ++part) {
      const int next = part == recipe_.score_parts
                           ? width
                           : (separate ? rope : width) * (part + 1) / recipe_.score_parts;
      if (part > 0) scratch_.assign(static_cast<size_t>(count) * kTileRows, 0.0F);
      float* sums = part > 0 ? scratch_.data() : stage.weights.data();
      AddScores(stage, count, start + done, std::min(start + next, width), sums);
      AddScores(stage, count, std::max(start + done - width, 0), start + next - width, sums);
      for (size_t i = 0; part > 0 && i < scratch_.size(); ++i) stage.weights[i] += scratch_[i];
      done = next;
    }
  }

  // Masks the scores, and returns each row's largest.
  Lanes Mask(Stage& stage, int64_t first) const {
    std::array<int, kTileRows> seen;
    Lanes masked;
    for (int row = 0; row < kTileRows; ++row) {
      seen[row] = static_cast<int>(
          std::clamp<int64_t>(std::min(rows_.visible[row], end_) - first, 0, recipe_.tile));
      stage.reached[row] = seen[row] > 0 ? 1 : 0;
      masked[row] = stage.reached[row] ? recipe_.mask_score : -INFINITY;
    }
    Lanes largest = AllLanes(-INFINITY);
    Vectorized([&, units = setting_.units] {
      for (int key = 0; key < std::ssize(stage.weights) / kTileRows; ++key) {
        float* scores = &stage.weights[static_cast<size_t>(key) * kTileRows];
        const int place = stage.keys.HasKey(key) ? key : recipe_.tile;
#pragma omp simd
        for (int row = 0; row < kTileRows; ++row) {
          const float computed = scores[row];
          const float filler = masked[row];
          const float score = place < seen[row] ? computed : filler;
          const float scaled = units.Scaled(score);
          const float before = largest[row];
          scores[row] = score;
          largest[row] = score != -INFINITY && scaled > before ? scaled : before;
        }
      }
    });
    return largest;
  }

  void UpdateMax(Stage& stage, const Lanes& largest) {
    for (int row = 0; row < kTileRows; ++row) {
      const float old_max = state_.max[row];
      const float rise = (largest[row] - old_max) * setting_.units.Factor(LseBase::kTwo);
      const bool lazy = recipe_.rescale_threshold > 0 && rise <= recipe_.rescale_threshold;
      if (!lazy) state_.max[row] = std::max(old_max, largest[row]);
      stage.factor[row] =
          stage.reached[row] && !lazy ? setting_.units.Rescale(old_max, state_.max[row]) : 1;
    }
  }

  void RoundWeights(Stage& stage) const {
    stage.rounded.assign(std::max(stage.weights.size(), size_t{kTileRows} * stage.keys.Depth()), 0);
    for (size_t i = 0; i < stage.weights.size(); ++i) {
      stage.rounded[i] = stage.weights[i] * recipe_.weight_scale;
    }
    const Format& format = setting_.operands.weights;
    const Overflow overflow = format.Bits() == 8 ? Overflow::kSaturate : Overflow::kNonFinite;
    RoundArray(stage.rounded, format, recipe_.weight_rounding, overflow);
  }

  // Tile `index` of the split, which may lie past its end.
  void ComputeWeights(Stage& stage, int64_t index) {
    const int64_t first = split_.begin + index * split_.stride;
    const auto count = static_cast<int>(std::clamp<int64_t>(end_ - first, 0, recipe_.tile));
    stage.keys.Read(setting_.problem, recipe_, setting_.operands, rows_, first, count);
    // Dequantising may overflow where the stored operands are finite, so this can return.
    if (!stage.keys.IsFinite() && std::exchange(checks_operands_, false)) {
      RequireFiniteOperands(setting_.problem, rows_, Dequantization::kExact);
    }
    // A finite mask gives weight even to the places past the last key.
    const size_t places = std::isfinite(recipe_.mask_score) && count > 0 ? recipe_.tile : count;
    stage.weights.assign(places * kTileRows, 0.0F);
    ComputeScores(stage, count, index % 2 == 1);
    UpdateMax(stage, Mask(stage, first));
    setting_.units.WeightArguments(state_.max, stage.weights);
    ExpArray(recipe_.exp, stage.weights);
    RoundWeights(stage);
  }

  std::span<const float> Summed(const Stage& stage) const {
    return SumsRounded() ? stage.rounded : stage.weights;
  }

  void Scale(const Lanes& factor, std::span<float> values) const {
    ScaleTile(factor.data(), static_cast<int>(values.size() / kTileRows), values.data());
    FlushIf(recipe_, values);
  }

  // out += the stage's rounded weights times its values, from the column `first` on.
  void AddValues(const Stage& stage, int first, std::span<float> out) {
    const int depth = stage.keys.Depth();
    if (depth == 0 || out.empty()) return;
    const float* weights = stage.rounded.data();
    if (recipe_.interleave_values) {
      interleaved_.resize(static_cast<size_t>(depth) * kTileRows);
      for (ptrdiff_t key = 0; key < depth; ++key) {
        std::copy_n(weights + key * kTileRows, kTileRows,
                    &interleaved_[InterleavedIndex(key) * kTileRows]);
      }
      weights = interleaved_.data();
    }
    const Instruction& instruction = setting_.operands.values;
    setting_.multiply(
        {instruction.unit, instruction.operands, weights, stage.keys.Values() + first, 1,
         stage.keys.ValueStride(), depth, static_cast<int>(out.size() / kTileRows)},
        out.data());
  }

  // Adds a tile's own product to O outside the matrix unit.
  void AddSeparately(const Stage& stage) {
    scratch_.assign(state_.out.size(), 0.0F);
    AddValues(stage, 0, scratch_);
    const bool deferred = recipe_.accumulation == Accumulation::kFusedFinish;
    const bool fused = recipe_.accumulation != Accumulation::kUnfused;
    const Lanes factor = deferred ? state_.last_factor : stage.factor;
    const auto reached = stage.reached;
    Vectorized([&] {
      for (size_t first = 0; first < scratch_.size(); first += kTileRows) {
        float* out = &state_.out[first];
        const float* product = &scratch_[first];
        float* added = deferred ? &state_.last_tile[first] : &scratch_[first];
#pragma omp simd
        for (int row = 0; row < kTileRows; ++row) {
          const float old = out[row];
          const float term = added[row];
          const float next = product[row];
          const float once = std::fma(old, factor[row], term);
          const float twice = old * factor[row] + term;
          out[row] = reached[row] == 0 ? old : fused ? once : twice;
          added[row] = reached[row] == 0 ? term : next;
        }
      }
    });
    for (int row = 0; row < kTileRows; ++row) {
      if (stage.reached[row]) state_.last_factor[row] = stage.factor[row];
    }
    FlushIf(recipe_, state_.out);
  }

  void AddTile(int64_t index) {
    Stage& stage = stages_[0];
    ComputeWeights(stage, index);
    sums_[0].Update(stage.factor, Summed(stage));
    if (recipe_.accumulation != Accumulation::kChained) return AddSeparately(stage);
    Scale(stage.factor, state_.out);
    AddValues(stage, 0, state_.out);
  }

  // Two groups of threads each own one tile of the pair, its sum, and half of the columns. Each
  // starts on its own tile's weights, and then takes the other's.
  void AddPair(int64_t index) {
    auto& [first, second] = stages_;
    const Lanes old_max = state_.max;
    ComputeWeights(first, index);
    ComputeWeights(second, index + 1);
    Lanes both;
    for (int row = 0; row < kTileRows; ++row) {
      const bool direct = recipe_.traversal == Traversal::kPairedDirect && second.reached[row];
      both[row] = direct ? setting_.units.Rescale(old_max[row], state_.max[row])
                         : first.factor[row] * second.factor[row];
    }
    FlushIf(recipe_, both);
    sums_[0].Update(first.factor, Summed(first));
    sums_[0].Scale(second.factor);
    sums_[1].Update(both, Summed(second));

    const int half = columns_ / 2;
    const std::span<float> left = std::span(state_.out).first(size_t{kTileRows} * half);
    const std::span<float> right = std::span(state_.out).subspan(left.size());
    Scale(first.factor, left);
    AddValues(first, 0, left);
    Scale(second.factor, left);
    AddValues(second, 0, left);

    Scale(both, right);
    AddValues(second, half, right);
    Scale(second.factor, first.weights);
    RoundWeights(first);
    AddValues(first, half, right);
  }

  const ReplaySetting& setting_;
  const Recipe& recipe_;
  const RowTile& rows_;
  const Array<float>& queries_;
  const Split& split_;
  int64_t end_;
  int columns_;
  bool checks_operands_;
  std::array<Stage, 2>& stages_;
  Array<float>& scratch_;
  Array<float> interleaved_;
  std::vector<RowSum> sums_;
  SplitState state_;
};

}  // namespace

SplitState ReplaySplit(const ReplaySetting& setting, const RowTile& rows,
                       const Array<float>& queries, const Split& split) {
  thread_local Workspace workspace;
  return SplitReplay(setting, rows, queries, split, workspace).Run();
}

}  // namespace lastbit
