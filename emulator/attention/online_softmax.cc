#include "emulator/attention/online_softmax.h"

#include <algorithm>
#include <utility>

#include "emulator/attention/exponent_rescale.h"
#include "emulator/attention/score_steps.h"
#include "numerics/convert.h"
#include "support/parallel.h"

namespace lastbit {
namespace {

// One tile on its way from keys to weights.
struct Stage {
  KeyTile keys;
  Array<float> weights;      // Scores and then unrounded weights, laid out [key][kTileRows].
  Array<float> rounded;      // Padded to the depth of `keys`.
  Array<float> interleaved;  // The same in the order of the values, if that is another.
  Lanes max = {};            // The tile's own, and then the running one.
  Lanes factor = {};         // a
  std::array<int, kTileRows> reached = {};  // Whether the tile meets the row's span.
  ExponentStep exponents;                   // With Rescaling::kExponentAdd only.
  bool is_short = false;                    // The keys end before the tile does.
  bool of_own_keys = false;                 // It lies past the split's restart.
};

// One turn of the kernel's loop.
struct Turn {
  Stage first;
  Lanes factor_before = {};  // That of each row's tile before.

  // In a paired traversal only.
  Stage second;
  Stage rescaled;   // The weights of `first`, under the maximum of `second`.
  Lanes both = {};  // The factor across the pair.
};

struct Columns {
  int begin;
  int end;
};

// Kept from split to split, since short splits would spend their time allocating.
Array<float>& Scratch() {
  thread_local Array<float> scratch;
  return scratch;
}

// The loop runs in waves of turns. Only the running maximum passes from turn to turn in order:
// threads share a wave's scores and weights by turn, and its products by column, so each sum keeps
// the kernel's order. One thread takes one turn at a time.
class SplitReplay {
 public:
  SplitReplay(const ReplaySetting& setting, const RowTile& rows, const Array<float>& queries,
              const Split& split, int threads)
      : setting_(setting),
        recipe_(setting.recipe),
        rows_(rows),
        queries_(queries),
        split_(split),
        threads_(threads),
        end_(std::min(split.end, rows.length)),
        restart_(std::clamp(split.restart, std::min(split.begin, end_), end_)),
        columns_(setting.problem.value_width),
        checks_operands_(setting.requires_finite),
        sums_(recipe_.IsPaired() ? 2 : 1,
              RowSum(recipe_, setting.operands.values, setting.multiply)) {}

  SplitState Run(std::vector<Turn>& room) {
    if (split_.begin >= end_) return {};
    state_.max = AllLanes(recipe_.initial_max);
    state_.out.resize(static_cast<size_t>(columns_) * kTileRows);
    if (recipe_.accumulation == Accumulation::kFusedFinish) state_.last_tile = state_.out;
    if (recipe_.sink == SinkStage::kStart && split_.is_first) StartFromSinks();
    const int64_t tiles = TilesIn(split_.begin, restart_) + TilesIn(restart_, end_);
    const int64_t turns = recipe_.IsPaired() ? (tiles + 1) / 2 : tiles;
    const int64_t wave = std::min(turns, WaveLength());
    room.resize(wave);
    for (int64_t first = 0; first < turns; first += wave) {
      RunWave(std::span(room).first(std::min(wave, turns - first)), first, tiles);
    }
    for (const RowSum& sum : sums_) {
      const Lanes total = sum.Total();
      for (int row = 0; row < kTileRows; ++row) state_.sum[row] += total[row];
    }
    if (SumsRounded()) {
      for (float& sum : state_.sum) sum /= recipe_.weight_scale;
    }
    if (AddsToExponents()) state_.out_factor = exponents_.Finish(state_.out);
    return std::move(state_);
  }

 private:
  int64_t TilesIn(int64_t begin, int64_t end) const {
    return (end - begin + split_.stride - 1) / split_.stride;
  }

  // Rows that are left out get their sink at the end: one that is infinite, that has no keys here,
  // or that the LSE must not include.
  void StartFromSinks() {
    const AttentionProblem& problem = setting_.problem;
    if (problem.sinks.empty() || problem.lse_sink != LseSink::kIncluded) return;
    Lanes sums = {};
    for (int row = 0; row < rows_.size; ++row) {
      const float sink = problem.sinks[problem.PlaceOf(rows_.rows[row]).head];
      const bool in_base2 = setting_.units.Factor(LseBase::kTwo) == 1;
      const float max = in_base2 ? sink * BaseFactor(LseBase::kE, LseBase::kTwo)
                                 : sink / setting_.units.Factor(LseBase::kE);
      const bool has_keys = rows_.first[row] < std::min(rows_.visible[row], end_);
      if (!has_keys || !std::isfinite(max)) continue;
      state_.max[row] = max;
      state_.has_sink[row] = true;
      sums[row] = std::ldexp(SumsRounded() ? recipe_.weight_scale : 1, recipe_.weight_offset);
    }
    sums_[0].Start(sums);
  }

  // Long enough to repay starting threads, and at most a few hundred megabytes.
  int64_t WaveLength() const {
    constexpr int64_t kKeysPerThread = 4096;
    constexpr int64_t kMostKeys = 1 << 16;
    constexpr int kShortestTile = 32;  // A shorter one is padded.
    if (threads_ == 1) return 1;
    const int keys = std::max(recipe_.tile, kShortestTile) * (recipe_.IsPaired() ? 2 : 1);
    return std::max<int64_t>(std::min(kKeysPerThread * threads_, kMostKeys) / keys, 1);
  }

  template <typename Task>
  void Share(int64_t count, const Task& task) const {
    if (threads_ > 1) return ParallelFor(count, threads_, task);
    for (int64_t i = 0; i < count; ++i) task(i);
  }

  void RunWave(std::span<Turn> wave, int64_t first_turn, int64_t tiles) {
    Share(std::ssize(wave), [&](int64_t i) {
      const int64_t turn = first_turn + i;
      if (recipe_.IsPaired()) {
        Score(wave[i].first, 2 * turn);
        Score(wave[i].second, 2 * turn + 1);
      } else {
        Score(wave[i].first, recipe_.traversal == Traversal::kBackward ? tiles - 1 - turn : turn);
      }
    });
    for (Turn& turn : wave) Advance(turn);
    Share(std::ssize(wave), [&](int64_t i) { Weigh(wave[i]); });

    constexpr int kNarrowestShare = 16;
    const int shares = std::clamp(columns_ / kNarrowestShare, 1, threads_);
    Share(shares + 1, [&](int64_t task) {
      const auto share = static_cast<int>(task);
      for (const Turn& turn : wave) {
        if (share == shares) {
          AddToSums(turn);
        } else {
          AddToOutput(turn, {columns_ * share / shares, columns_ * (share + 1) / shares});
        }
      }
    });
  }

  bool AddsToExponents() const { return recipe_.rescale == Rescaling::kExponentAdd; }

  bool SumsRounded() const {
    return recipe_.sum_rounded || recipe_.sum_terms == SumTerms::kMatrixUnit;
  }

  // The dot products of `count` keys, over the elements [first, last).
  void AddScores(const Stage& stage, int count, int first, int last, float* scores) const {
    if (first >= last || count == 0) return;
    // A short last run is padded, so that its two halves are still instructions of their own.
    const int width = setting_.problem.qk_width;
    const int cut = width / 32 * 32 + EarlyProducts(width % 32);
    if (recipe_.interleave_scores && first < cut && cut < last) {
      AddScores(stage, count, first, cut, scores);
      return AddScores(stage, count, cut, last, scores);
    }
    const Instruction& instruction = setting_.operands.scores;
    setting_.multiply(
        {instruction.unit, instruction.operands, &queries_[static_cast<size_t>(first) * kTileRows],
         stage.keys.Keys() + first, setting_.problem.qk_width, 1, last - first, count},
        scores);
  }

  void ComputeScores(Stage& stage, int count, bool odd) const {
    Array<float>& scratch = Scratch();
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
      if (part > 0) scratch.assign(static_cast<size_t>(count) * kTileRows, 0.0F);
      float* sums = part > 0 ? scratch.data() : stage.weights.data();
      AddScores(stage, count, start + done, std::min(start + next, width), sums);
      AddScores(stage, count, std::max(start + done - width, 0), start + next - width, sums);
      for (size_t i = 0; part > 0 && i < scratch.size(); ++i) stage.weights[i] += scratch[i];
      done = next;
    }
  }

  // The cap, the biases and the holes of a mask.
  void ApplyRules(Stage& stage, int64_t first, int count) const {
    const AttentionProblem& problem = setting_.problem;
    if (problem.score.IsPlain() && !problem.visibility.mask) return;
    for (int key = 0; key < count; ++key) {
      if (!stage.keys.HasKey(key)) continue;
      const auto scores = std::span(stage.weights).subspan(size_t{kTileRows} * key, kTileRows);
      if (!problem.score.IsPlain()) {
        CapAndBias(problem, recipe_, setting_.operands.folded, rows_, first + key, scores);
      }
      for (int row = 0; problem.visibility.mask && row < rows_.size; ++row) {
        if (!Sees(problem, rows_, row, first + key)) scores[row] = recipe_.mask_score;
      }
    }
  }

  // Masks the scores outside each row's span, and returns the row's largest.
  Lanes Mask(Stage& stage, int64_t first, int64_t end) const {
    const auto in_tile = [&](int64_t position) {
      return static_cast<int>(std::clamp<int64_t>(position - first, 0, recipe_.tile));
    };
    std::array<int, kTileRows> skipped;
    std::array<int, kTileRows> seen;
    Lanes masked;
    for (int row = 0; row < kTileRows; ++row) {
      skipped[row] = in_tile(rows_.first[row]);
      seen[row] = in_tile(std::min(rows_.visible[row], end));
      stage.reached[row] = seen[row] > skipped[row] ? 1 : 0;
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
          const float from_first = place >= skipped[row] ? computed : filler;
          const float score = place < seen[row] ? from_first : filler;
          const float scaled = units.Scaled(score);
          const float before = largest[row];
          scores[row] = score;
          largest[row] = score != -INFINITY && scaled > before ? scaled : before;
        }
      }
    });
    return largest;
  }

  // Tile `index` of the split, which may lie past its end.
  void Score(Stage& stage, int64_t index) const {
    const int64_t before_restart = TilesIn(split_.begin, restart_);
    stage.of_own_keys = index >= before_restart;
    const int64_t first = stage.of_own_keys ? restart_ + (index - before_restart) * split_.stride
                                            : split_.begin + index * split_.stride;
    const int64_t end = stage.of_own_keys ? end_ : restart_;
    const auto count = static_cast<int>(std::clamp<int64_t>(end - first, 0, recipe_.tile));
    const int64_t listed = setting_.problem.requests[rows_.request].length - rows_.origin;
    stage.is_short = first + recipe_.tile >
                     std::min({split_.end, listed, stage.of_own_keys ? listed : split_.restart});
    stage.keys.Read(setting_.problem, recipe_, setting_.operands, rows_, first, count);
    // A finite mask gives weight even to the places past the last key.
    const size_t places = std::isfinite(recipe_.mask_score) && count > 0 ? recipe_.tile : count;
    stage.weights.assign(places * kTileRows, 0.0F);
    ComputeScores(stage, count, index % 2 == 1);
    stage.keys.ScaleScores(stage.weights);
    ApplyRules(stage, first, count);
    stage.max = Mask(stage, first, end);
  }

  void UpdateMax(Stage& stage) {
    // Dequantising may overflow where the stored operands are finite, so this can return.
    if (!stage.keys.IsFinite() && std::exchange(checks_operands_, false)) {
      RequireFiniteOperands(setting_.problem, rows_, Dequantization::kExact);
    }
    Lanes largest = stage.max;
    if (recipe_.max_headroom > 0) {
      for (float& max : largest) max += recipe_.max_headroom / setting_.units.Factor(LseBase::kTwo);
    }
    for (int row = 0; row < kTileRows; ++row) {
      const float old_max = state_.max[row];
      const float rise = (largest[row] - old_max) * setting_.units.Factor(LseBase::kTwo);
      const bool lazy = recipe_.rescale_threshold > 0 && rise <= recipe_.rescale_threshold;
      if (!lazy) state_.max[row] = std::max(old_max, largest[row]);
      stage.factor[row] =
          stage.reached[row] && !lazy ? setting_.units.Rescale(old_max, state_.max[row]) : 1;
    }
    stage.max = state_.max;
    if (!AddsToExponents()) return;
    stage.exponents = exponents_.Advance(stage.max, setting_.units.Factor(LseBase::kE),
                                         stage.reached, setting_.operands.weights);
  }

  void Advance(Turn& turn) {
    const Lanes old_max = state_.max;
    UpdateMax(turn.first);
    if (recipe_.accumulation != Accumulation::kChained) {
      turn.factor_before = state_.last_factor;
      for (int row = 0; row < kTileRows; ++row) {
        if (turn.first.reached[row]) state_.last_factor[row] = turn.first.factor[row];
      }
    }
    if (!recipe_.IsPaired()) return;
    UpdateMax(turn.second);
    for (int row = 0; row < kTileRows; ++row) {
      const bool direct = recipe_.traversal == Traversal::kPairedDirect && turn.second.reached[row];
      turn.both[row] = direct ? setting_.units.Rescale(old_max[row], state_.max[row])
                              : turn.first.factor[row] * turn.second.factor[row];
    }
    FlushIf(recipe_, turn.both);
  }

  void RoundWeights(Stage& stage, const KeyTile& keys) const {
    const int depth = keys.Depth();
    stage.rounded.assign(std::max(stage.weights.size(), size_t{kTileRows} * depth), 0);
    for (size_t i = 0; i < stage.weights.size(); ++i) {
      stage.rounded[i] = stage.weights[i] * recipe_.weight_scale;
    }
    keys.ScaleWeights(stage.rounded);
    if (AddsToExponents()) stage.exponents.ScaleWeights(stage.rounded);
    const Format& format = setting_.operands.weights;
    const Overflow overflow = format.Bits() == 8 ? Overflow::kSaturate : Overflow::kNonFinite;
    RoundArray(stage.rounded, format, recipe_.weight_rounding, overflow);
    if (!InterleavesValues(recipe_)) return;
    stage.interleaved.resize(static_cast<size_t>(depth) * kTileRows);
    for (ptrdiff_t key = 0; key < depth; ++key) {
      std::copy_n(&stage.rounded[key * kTileRows], kTileRows,
                  &stage.interleaved[InterleavedIndex(key) * kTileRows]);
    }
  }

  void ComputeWeights(Stage& stage) const {
    setting_.units.WeightArguments(stage.max, stage.is_short, stage.weights);
    if (recipe_.exp_degree > 0) {
      PolynomialExpArray(recipe_.exp_degree, BaseOf(recipe_.exp), stage.weights);
    } else {
      ExpArray(recipe_.exp, stage.weights);
    }
    RoundWeights(stage, stage.keys);
  }

  void Weigh(Turn& turn) const {
    ComputeWeights(turn.first);
    if (!recipe_.IsPaired()) return;
    ComputeWeights(turn.second);
    turn.rescaled.weights = turn.first.weights;
    Scale(turn.second.factor, turn.rescaled.weights);
    RoundWeights(turn.rescaled, turn.first.keys);
  }

  std::span<const float> Summed(const Stage& stage) const {
    return SumsRounded() ? stage.rounded : stage.weights;
  }

  void Scale(const Lanes& factor, std::span<float> values) const {
    ScaleTile(factor.data(), static_cast<int>(values.size() / kTileRows), values.data());
    FlushIf(recipe_, values);
  }

  void AddToSums(const Turn& turn) {
    sums_[0].Update(turn.first.factor, Summed(turn.first));
    if (!recipe_.IsPaired()) return;
    sums_[0].Scale(turn.second.factor);
    sums_[1].Update(turn.both, Summed(turn.second));
  }

  static std::span<float> Part(Array<float>& out, Columns columns) {
    return std::span(out).subspan(size_t{kTileRows} * columns.begin,
                                  size_t{kTileRows} * (columns.end - columns.begin));
  }

  // out += the rounded weights of `stage` times the values of `keys`, from the column `first` on.
  void AddValues(const Stage& stage, const KeyTile& keys, int first, std::span<float> out) const {
    if (keys.Depth() == 0 || out.empty()) return;
    const Array<float>& weights = InterleavesValues(recipe_) ? stage.interleaved : stage.rounded;
    const Instruction& instruction = setting_.operands.values;
    setting_.multiply(
        {instruction.unit, instruction.operands, weights.data(), keys.Values() + first, 1,
         keys.ValueStride(), keys.Depth(), static_cast<int>(out.size() / kTileRows)},
        out.data());
  }

  Lanes FactorOfOutput(const Stage& stage) const {
    return AddsToExponents() ? AllLanes(1) : stage.factor;
  }

  // Adds a tile's own product to O outside the matrix unit.
  void AddSeparately(const Turn& turn, Columns columns) {
    const Stage& stage = turn.first;
    const std::span<float> own = Part(state_.out, columns);
    Array<float>& scratch = Scratch();
    scratch.assign(own.size(), 0.0F);
    AddValues(stage, stage.keys, columns.begin, scratch);
    const bool deferred = recipe_.accumulation == Accumulation::kFusedFinish;
    const bool fused = recipe_.accumulation != Accumulation::kUnfused;
    Lanes factor = deferred ? turn.factor_before : FactorOfOutput(stage);
    if (!fused && recipe_.flush_subnormals) Scale(std::exchange(factor, AllLanes(1)), own);
    const auto reached = stage.reached;
    float* terms = deferred ? Part(state_.last_tile, columns).data() : scratch.data();
    Vectorized([&] {
      for (size_t first = 0; first < scratch.size(); first += kTileRows) {
        float* out = &own[first];
        const float* product = &scratch[first];
        float* added = terms + first;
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
    FlushIf(recipe_, own);
  }

  // Two groups of the kernel's threads each own one tile of the pair, its sum, and half of the
  // columns. Each starts on its own tile's weights, and then takes the other's.
  void AddPair(const Turn& turn, Columns columns) {
    const Stage& first = turn.first;
    const Stage& second = turn.second;
    const int half = std::clamp(columns_ / 2, columns.begin, columns.end);
    const std::span<float> left = Part(state_.out, {columns.begin, half});
    Scale(first.factor, left);
    AddValues(first, first.keys, columns.begin, left);
    Scale(second.factor, left);
    AddValues(second, second.keys, columns.begin, left);

    const std::span<float> right = Part(state_.out, {half, columns.end});
    Scale(turn.both, right);
    AddValues(second, second.keys, half, right);
    AddValues(turn.rescaled, first.keys, half, right);
  }

  void AddToOutput(const Turn& turn, Columns columns) {
    if (recipe_.IsPaired()) return AddPair(turn, columns);
    if (AddsToExponents()) turn.first.exponents.AddToBits(Part(state_.out, columns));
    const bool chained = recipe_.accumulation == Accumulation::kChained ||
                         (recipe_.own_keys_chained && turn.first.of_own_keys);
    if (!chained) return AddSeparately(turn, columns);
    const std::span<float> own = Part(state_.out, columns);
    Scale(FactorOfOutput(turn.first), own);
    AddValues(turn.first, turn.first.keys, columns.begin, own);
  }

  const ReplaySetting& setting_;
  const Recipe& recipe_;
  const RowTile& rows_;
  const Array<float>& queries_;
  const Split& split_;
  int threads_;
  int64_t end_;
  int64_t restart_;
  int columns_;
  bool checks_operands_;
  std::vector<RowSum> sums_;
  ExponentRescaler exponents_;
  SplitState state_;
};

}  // namespace

SplitState ReplaySplit(const ReplaySetting& setting, const RowTile& rows,
                       const Array<float>& queries, const Split& split, int threads) {
  thread_local std::vector<Turn> kept;  // Like the scratch. A long wave is too large to keep.
  std::vector<Turn> wave;
  return SplitReplay(setting, rows, queries, split, threads).Run(threads == 1 ? kept : wave);
}

}  // namespace lastbit
