#include "verify/ops/attention/exact_verdict.h"

#include <cmath>

#include "emulator/attention/replay.h"
#include "verify/ops/attention/wording.h"

namespace lastbit {
namespace {

// Counts representable numbers upward from zero, with -0 one step below +0.
int64_t Ordinal(float value, const Format& format) {
  const int64_t steps =
      Round(std::fabs(value), format, Rounding::kNearestEven, Overflow::kNonFinite);
  return std::signbit(value) ? -steps - 1 : steps;
}

struct Differences {
  Format format;
  int64_t count = 0;
  double steps = 0;  // Of the worst, which the fields below describe.
  int64_t row = 0;
  int channel = 0;
  float kernel = 0;
  float replay = 0;

  // Returns whether the two words differ.
  bool Compare(float kernel_word, float replay_word, int64_t at_row, int at_channel) {
    if (std::bit_cast<uint32_t>(kernel_word) == std::bit_cast<uint32_t>(replay_word)) return false;
    if (std::isnan(kernel_word) && std::isnan(replay_word)) return false;
    ++count;
    const double apart = std::isnan(kernel_word) || std::isnan(replay_word)
                             ? INFINITY
                             : static_cast<double>(std::abs(Ordinal(kernel_word, format) -
                                                            Ordinal(replay_word, format)));
    if (apart > steps) *this = {format, count, apart, at_row, at_channel, kernel_word, replay_word};
    return true;
  }

  void Describe(const AttentionProblem& problem, const std::string& place,
                std::vector<Detail>& details) const {
    if (count == 0) return;
    details.push_back({"worst", Text("{}  ({})", place, RequestText(problem, row))});
    details.push_back({"kernel", WordText(kernel, format)});
    details.push_back({"replay", WordText(replay, format)});
    if (std::isfinite(steps)) details.push_back({"apart", Text("{} in the last place", steps)});
  }
};

bool GuessesProcessorCount(const AttentionProblem& problem, const Recipe& recipe) {
  using enum SplitPlan;
  const SplitPlan plan = recipe.split_plan;
  return !problem.processor_count && problem.requests.front().split_starts.empty() &&
         (plan == kBalanced || plan == kPacked || plan == kCapped || plan == kWaves ||
          plan == kDynamic || plan == kSegments || plan == kCosted);
}

void MatchEmptyRows(const AttentionProblem& problem, const StoredOutputs& outputs,
                    const Recipe& recipe, AttentionOutputs& replay) {
  std::vector<float> words(problem.value_width);
  for (const RowTile& tile : RowTiles(problem)) {
    for (int lane = 0; lane < tile.size; ++lane) {
      if (SeesAnyKey(problem, tile, lane)) continue;
      outputs.out.ReadElements(tile.rows[lane], words);
      MatchEmptyRow(recipe, words, {&replay.out[tile.rows[lane] * words.size()], words.size()});
    }
  }
}

}  // namespace

CaseResult ExactVerdict(const AttentionProblem& problem, const StoredOutputs& outputs,
                        const Recipe& recipe, const Execution& execution) {
  AttentionOutputs replay = ReplayFinite(problem, recipe, execution);
  MatchEmptyRows(problem, outputs, recipe, replay);

  CaseResult result;
  result.row_ratios.resize(problem.Rows());
  result.token_lengths = TokenLengths(problem);
  const std::optional<Fp8Output>& fp8 = problem.fp8_out;
  if (fp8) fp8->ToCodes(replay.out);
  Differences out{fp8 ? fp8->format : problem.out_format};
  Differences lse{outputs.lse_format};
  int64_t nan_rows = 0;
  std::vector<float> words(problem.value_width);
  for (int64_t row = 0; row < problem.Rows(); ++row) {
    outputs.out.ReadElements(row, words);
    if (fp8) fp8->ToCodes(words);
    const float* expected = &replay.out[row * problem.value_width];
    bool differs = false;
    for (int channel = 0; channel < problem.value_width; ++channel) {
      differs |= out.Compare(words[channel], expected[channel], row, channel);
    }
    if (!outputs.lse.empty()) {
      const float stored =
          RoundTo(replay.lse[row], lse.format, Rounding::kNearestEven, Overflow::kNonFinite);
      differs |= lse.Compare(outputs.lse[row], stored, row, 0);
    }
    result.row_ratios[row] = differs ? INFINITY : 0;
    nan_rows += !differs && std::isnan(words[0]) ? 1 : 0;
  }

  const int64_t out_words = std::ssize(replay.out);
  result.differing = out.count + lse.count;
  result.compared = out_words + std::ssize(outputs.lse);
  result.verdict = result.differing == 0 ? Verdict::kPass : Verdict::kFail;
  result.worst_ratio = result.differing == 0 ? 0 : INFINITY;
  result.summary = Text("{} of {} output words", out.count, out_words);
  if (!outputs.lse.empty()) {
    result.summary += Text(" and {} of {} LSE words", lse.count, outputs.lse.size());
  }
  result.summary += " differ from the replay";
  out.Describe(problem, Text("out[{}, dim {}]", RowText(problem, out.row), out.channel),
               result.details);
  lse.Describe(problem, Text("lse[{}]", RowText(problem, lse.row)), result.details);
  if (result.differing > 0 && GuessesProcessorCount(problem, recipe)) {
    result.notes.push_back(Text(
        "The replay assumed {} processors, and the splits depend on that. If the GPU has another "
        "count, give metadata 'processor_count' or record the splits.",
        recipe.processor_count));
  }
  if (result.differing > 0 && (!problem.score.slopes.empty() || problem.score.bias)) {
    result.notes.emplace_back(
        "A recipe has one order for ALiBi and a bias, so a right kernel may differ here. The tier "
        "'tight' allows for any.");
  }
  if (nan_rows > 0) {
    result.notes.push_back(
        Text("The kernel wrote NaN into {}, as its recipe does.", Count(nan_rows, "row")));
  }
  return result;
}

}  // namespace lastbit
