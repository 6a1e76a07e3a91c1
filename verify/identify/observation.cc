#include "verify/identify/observation.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "numerics/convert.h"

namespace lastbit {
namespace {

// 0 for the same bits or two NaNs, and otherwise 1 + about log2 of the distance in ulps.
int Distance(float a, float b, const Format& format) {
  constexpr int kFarthest = 12;
  const int last_place = format.StoredExponent(b) - format.fraction_bits;
  const int distance = std::clamp(1 + ExponentOf(double{a} - b) - last_place, 1, kFarthest);
  const bool same =
      std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) || (std::isnan(a) && std::isnan(b));
  return same ? 0 : distance;
}

int64_t WorkOf(const Recipe& recipe, const Sample& sample, int64_t splits) {
  constexpr int64_t kScalarExp = 200;
  constexpr int64_t kPartColumn = 64;
  const MatrixUnit unit = recipe.matrix_unit;
  const int64_t slowdown = unit == MatrixUnit::kCdna3 ? 6 : unit == MatrixUnit::kCdna2 ? 3 : 1;
  const bool vector_exp = recipe.exp == ExpFunction::kEx2Ftz || recipe.exp == ExpFunction::kEx2;
  return sample.Work() * slowdown +
         kTileRows * ((vector_exp ? 0 : sample.tile.length * kScalarExp) +
                      splits * sample.observation->problem.value_width * kPartColumn);
}

// `width` elements from each of `starts`, of unscaled rows that are stored in one piece.
RowSource Slices(const RowSource& source, const std::string& name,
                 std::initializer_list<int> starts, int width) {
  RowSource slices;
  for (const int start : starts) {
    RowPart& part = slices.parts.emplace_back(source.parts.front());
    part.tensor = name;
    part.rows.base += start * part.format.Bits() / 8;
    part.width = width;
  }
  return slices;
}

}  // namespace

int64_t Sample::Work() const {
  constexpr int64_t kOverheadInKeys = 48;
  constexpr int64_t kOverheadInElements = 64;
  const AttentionProblem& problem = observation->problem;
  return (tile.length + kOverheadInKeys) * kTileRows *
         (problem.qk_width + problem.value_width + kOverheadInElements);
}

bool Sample::IsFirstOfRequest() const {
  const AttentionProblem& problem = observation->problem;
  return tile.rows[0] == problem.requests[tile.request].first_token * problem.heads;
}

std::vector<Sample> SamplesOf(const std::shared_ptr<const Observation>& observation) {
  std::vector<Sample> samples;
  for (const RowTile& tile : RowTiles(observation->problem)) {
    const Focus focus = observation->focus.empty() ? Focus::kAny : observation->focus[tile.request];
    samples.push_back({observation, tile, focus, (1U << tile.size) - 1});
  }
  return samples;
}

std::vector<Sample> SketchesOf(const Observation& observation) {
  if (observation.focus.empty()) return {};
  Observation sketch = observation;
  AttentionProblem& problem = sketch.problem;
  // Where the designs put their scores. Separate keys hold nothing else.
  const int rope = problem.form == CacheForm::kPaged ? 0 : problem.value_width;
  const int half = problem.value_width / 2;
  // In a merge by Triton a column's lane matters, and lanes repeat after two slices.
  const bool slices = half % (2 * kSketchColumns) == 0;
  const int columns = slices ? kSketchColumns : half;
  const int second = slices ? half + kSketchColumns : half;
  sketch.whole_value_width = problem.value_width;
  problem.queries = Slices(problem.queries, "queries", {rope}, kSketchScoreElements);
  problem.keys = Slices(problem.keys, "keys", {rope}, kSketchScoreElements);
  problem.values = Slices(problem.values, "values", {0, second}, columns);
  sketch.outputs.out = Slices(sketch.outputs.out, "out", {0, second}, columns);
  problem.qk_width = problem.latent_width = kSketchScoreElements;
  problem.value_width = 2 * columns;
  std::vector<Sample> samples = SamplesOf(std::make_shared<Observation>(std::move(sketch)));
  std::erase_if(samples, [](const Sample& sample) {
    return !sample.IsFirstOfRequest() || sample.focus == Focus::kScores ||
           sample.focus == Focus::kAny;
  });
  return samples;
}

Mismatch& Mismatch::operator+=(const Mismatch& other) {
  differing += other.differing;
  compared += other.compared;
  cost += other.cost;
  return *this;
}

double Mismatch::MatchRate() const {
  return compared == 0 ? 0 : 1 - static_cast<double>(differing) / static_cast<double>(compared);
}

Mismatch Comparer::Compare(const Sample& sample) {
  const Observation& seen = *sample.observation;
  auto replayer = std::find_if(replayers_.begin(), replayers_.end(),
                               [&](const auto& entry) { return entry.first == &seen; });
  if (replayer == replayers_.end()) {
    replayers_.emplace_back(&seen, Replayer(seen.problem, recipe_));
    replayer = replayers_.end() - 1;
    replayer->second.SetWholeValueWidth(seen.whole_value_width);
  }
  AttentionOutputs replayed = replayer->second.Run(sample.tile, 1);
  work_ += WorkOf(recipe_, sample, std::ssize(replayer->second.SplitsOf(sample.tile)));
  const Format& lse_format = seen.outputs.lse_format;
  RoundArray(replayed.lse, lse_format, Rounding::kNearestEven, Overflow::kNonFinite);

  Mismatch mismatch;
  std::vector<float> out(seen.problem.value_width);
  for (int lane = 0; lane < sample.tile.size; ++lane) {
    if (!sample.compared[lane]) continue;
    const int64_t row = sample.tile.rows[lane];
    seen.outputs.out.ReadElements(row, out);
    int row_distance = 0;
    float* own = &replayed.out[lane * out.size()];
    const bool same = std::memcmp(own, out.data(), std::span(out).size_bytes()) == 0;
    if (!same && !SeesAnyKey(seen.problem, sample.tile, lane))
      MatchEmptyRow(recipe_, out, {own, out.size()});
    for (size_t column = 0; !same && column < out.size(); ++column) {
      const int distance = Distance(own[column], out[column], seen.problem.out_format);
      mismatch.differing += distance > 0 ? 1 : 0;
      row_distance += distance;
    }
    mismatch.compared += std::ssize(out);
    mismatch.cost += std::log2(1 + row_distance);
    if (seen.outputs.lse.empty()) continue;
    const int distance = Distance(replayed.lse[lane], seen.outputs.lse[row], lse_format);
    mismatch += {distance > 0 ? 1 : 0, 1, std::log2(1 + distance)};
  }
  return mismatch;
}

std::vector<Mismatch> CompareEach(const Recipe& recipe, std::span<const Sample> samples,
                                  int threads) {
  constexpr int64_t kRun = 8;  // Samples that share one plan.
  std::vector<Mismatch> mismatches(samples.size());
  ParallelFor((std::ssize(samples) + kRun - 1) / kRun, threads, [&](int64_t run) {
    Comparer comparer(recipe);
    for (int64_t i = run * kRun; i < std::min((run + 1) * kRun, std::ssize(samples)); ++i) {
      mismatches[i] = comparer.Compare(samples[i]);
    }
  });
  return mismatches;
}

Mismatch Total(std::span<const Mismatch> mismatches) {
  Mismatch total;
  for (const Mismatch& mismatch : mismatches) total += mismatch;
  return total;
}

}  // namespace lastbit
