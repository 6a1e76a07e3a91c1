#include "verify/ops/attention/symptoms/row.h"

#include <bit>

#include "emulator/attention/formed_queries.h"
#include "support/simd.h"

namespace lastbit::symptoms {
namespace {

constexpr uint64_t kMostValueElements = 1 << 19;  // Of a list, before its values are folded.
constexpr int kFewestColumns = 32;
constexpr double kWeightless = 1e-30;

double SumOfSquares(const Numbers& numbers) {
  double sum = 0;
  for (const double number : numbers) sum += number * number;
  return sum;
}

// The deviation of a score in a right kernel.
double ScoreNoise(const Row& row) {
  const AttentionProblem& problem = *row.problem;
  double largest = 0;
  for (int64_t key = row.band.begin; key < row.band.end; ++key) {
    if (row.weights[key] > kWeightless) largest = std::max(largest, std::fabs(row.scaled[key]));
  }
  const bool is_fp8 = problem.query_format.Bits() == 8;
  const double ramp = std::fabs(row.slope) * static_cast<double>(row.length);
  double noise = (is_fp8 ? 0x1p-12 : 0x1p-22) * (largest + 8) + 0x1p-23 * ramp;
  if (problem.keys.IsScaled() && !is_fp8)
    noise += problem.query_format.UnitRoundoff() / 4 * (largest + 2);
  if (problem.score.softcap > 0) noise += 0x1p-13 * row.Capped(largest);
  return noise;
}

}  // namespace

double AddLogs(double a, double b) {
  const double top = std::max(a, b);
  return std::isinf(top) ? top : top + std::log1p(std::exp(-std::fabs(a - b)));
}

double Row::Capped(double x) const {
  const double cap = problem->score.softcap;
  return cap > 0 ? cap * std::tanh(x / cap) : x;
}

double Row::Bias(int64_t key) const { return problem->score.bias.At(token, head, key, 0); }

Numbers Row::Softmax(KeyRange keys, const OfPosition& score_of, double with_sink) const {
  Numbers result(list->Size());
  keys = {std::max<int64_t>(keys.begin, 0), std::min(keys.end, list->Size())};
  double largest = with_sink;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    const double score = score_of(key);
    result[key] = std::isfinite(score) ? score : -INFINITY;
    largest = std::max(largest, result[key]);
  }
  if (std::isinf(largest)) return Numbers(list->Size());
  double sum = std::exp(with_sink - largest);
  for (int64_t key = keys.begin; key < keys.end; ++key)
    sum += result[key] = std::exp(result[key] - largest);
  for (int64_t key = keys.begin; key < keys.end; ++key) result[key] /= sum;
  return result;
}

Numbers Row::Mix(const Numbers& key_weights) const {
  const int columns = list->Columns();
  Numbers sum(columns);
  const int64_t keys = std::min(list->Size(), std::ssize(key_weights));
  Vectorized([&] {
    for (int64_t key = 0; key < keys; ++key) {
      const double weight = key_weights[key];
      if (!(std::fabs(weight) > kWeightless)) continue;
      const float* value = list->Value(key);
#pragma omp simd
      for (int column = 0; column < columns; ++column) sum[column] += weight * value[column];
    }
  });
  return sum;
}

Numbers Row::Attended(std::span<const float> with_query, const KeyList& keys,
                      const KeyList& values) const {
  const Numbers dots = keys.Dots(with_query);
  const auto score_of = [&](int64_t key) {
    if (!Sees(key) || key >= keys.Size()) return -double{INFINITY};
    return Score(key, dots[key] * problem->score.scale);
  };
  Row reading;
  reading.list = &values;
  return reading.Mix(Softmax(band, score_of, sink));
}

Numbers Row::Rescored(const OfPosition& score_of) const {
  const auto if_seen = [&](int64_t key) { return Sees(key) ? score_of(key) : -INFINITY; };
  return Mix(Softmax(band, if_seen, sink));
}

double Row::Misfit(const Numbers& prediction, double factor) const {
  if (prediction.size() != out.size()) return INFINITY;
  double sum = 0;
  for (size_t column = 0; column < out.size(); ++column) {
    const double miss = out[column] - factor * prediction[column];
    sum += miss * miss * precision[column];
  }
  return std::isnan(sum) ? INFINITY : std::sqrt(sum);
}

double Row::Gain(const Numbers& prediction) const {
  double product = 0;
  double squares = 0;
  for (size_t column = 0; column < prediction.size(); ++column) {
    product += out[column] * prediction[column] * precision[column];
    squares += prediction[column] * prediction[column] * precision[column];
  }
  return product / squares;
}

RowReader::RowReader(const Case& call, const Contract& contract, std::string_view dequantization)
    : problem_(WithFormedQueries(ResolveAttention(call, contract.conventions), contract.query)),
      outputs_(ResolveOutputs(call, problem_)),
      form_(dequantization.empty() ? DequantizationsToTry(contract, problem_).front()
                                   : Parse<Dequantization>("dequantization", dequantization)),
      weight_format_(PromisedWeightFormat(contract, problem_)) {
  if (const Tensor* table = call.Find("block_table")) {
    block_table_ = ReadIntegers(*table, "block_table");
  }
}

int64_t RowReader::RequestOf(int64_t token) const {
  const auto after = std::ranges::upper_bound(problem_.requests, token, {}, &Request::first_token);
  return after - problem_.requests.begin() - 1;
}

const KeyList& RowReader::ListOf(int64_t request, int kv_head, int columns) {
  return lists_
      .try_emplace({request, kv_head, columns}, problem_, form_, problem_.requests[request],
                   kv_head, columns)
      .first->second;
}

std::vector<float> RowReader::Query(int64_t index) const {
  std::vector<float> query(problem_.qk_width);
  problem_.queries.ReadOperands(index, Dequantization::kExact, kFp32, query);
  return query;
}

Row RowReader::Reference(int64_t index, int columns) {
  Row row;
  row.problem = &problem_;
  row.index = index;
  row.token = index / problem_.heads;
  row.head = static_cast<int>(index % problem_.heads);
  row.kv_head = row.head / (problem_.heads / problem_.kv_heads);
  row.request = RequestOf(row.token);
  const Request& request = problem_.requests[row.request];
  const Visibility& rules = problem_.visibility;
  row.length = request.length;
  row.queries = request.tokens;
  row.query = row.token - request.first_token;
  row.position = rules.Position(request, row.token);
  row.band = rules.Band(request, row.token);
  row.band.end = std::clamp<int64_t>(row.band.end, 0, row.length);
  row.band.begin = std::clamp<int64_t>(row.band.begin, 0, row.band.end);
  if (!problem_.score.slopes.empty()) {
    row.slope = problem_.score.slopes[row.head];
    row.alibi_zero = AlibiZero(problem_.score.alibi_origin, rules, request, row.token);
  }
  if (!problem_.sinks.empty()) row.sink = problem_.sinks[row.head];

  row.list = &ListOf(row.request, row.kv_head, columns);
  row.q = Query(index);
  row.scaled = row.list->Dots(row.q);
  for (int64_t key = 0; key < row.list->Size(); ++key) {
    const double score = row.Score(key, row.scaled[key] *= problem_.score.scale);
    const bool counts = std::isfinite(score) && !rules.Masks(row.token, row.head, key);
    row.scores.push_back(counts ? score : -INFINITY);
    if (row.Sees(key)) row.top = std::max(row.top, score);
  }
  double sum = 0;
  for (int64_t key = row.band.begin; key < row.band.end; ++key) {
    if (!row.Sees(key)) continue;
    const double weight = std::exp(row.scores[key] - row.top);
    sum += weight;
    ++row.seen;
    row.weighty += weight > 1e-3 ? 1 : 0;
  }
  row.lse = row.top + std::log(sum);
  row.weights = row.Softmax(
      row.band, [&](int64_t key) { return row.scores[key]; }, row.sink);
  row.reference = row.Mix(row.weights);
  return row;
}

// A column's variance follows its own size, for the output's rounding, and the sum of (p v)^2, for
// the weights'. That sum is the reference's, brought to the size of the kernel's row.
void RowReader::AddPrecision(Row& row) const {
  const size_t columns = row.out.size();
  Numbers own(columns);
  for (size_t i = 0; i < row.channels.size(); ++i)
    own[i % columns] += double{row.channels[i]} * row.channels[i];
  Numbers keywise(columns);
  Numbers underflow(columns);
  const double least_weight =
      weight_format_.HalfUlp(0) * std::exp(row.top - AddLogs(row.lse, row.sink));
  for (int64_t key = row.band.begin; key < row.band.end; ++key) {
    const double weight = row.weights[key];
    if (!(weight > kWeightless)) continue;
    const double lost = std::min(weight, least_weight);
    const float* value = row.list->Value(key);
#pragma omp simd
    for (size_t column = 0; column < columns; ++column) {
      const double square = double{value[column]} * value[column];
      keywise[column] += weight * weight * square;
      underflow[column] += lost * lost * square;
    }
  }

  for (size_t column = 0; column < columns; ++column)
    row.lit_columns += row.out[column] != 0 || row.reference[column] != 0 ? 1 : 0;
  const double lit = std::max(row.lit_columns, 1);
  const double squares = SumOfSquares(row.out);
  const double expected = SumOfSquares(row.reference);
  const double growth = squares > 0 && expected > 0 ? squares / expected : 1;
  const Format& stored = problem_.fp8_out ? problem_.fp8_out->format : problem_.out_format;
  const double smallest = stored.HalfUlp(0) * (problem_.fp8_out ? problem_.fp8_out->scale : 1);
  const double of_output = 2 * std::pow(stored.UnitRoundoff(), 2) / 3;
  const double of_weights = std::pow(std::max(weight_format_.UnitRoundoff(), 0x1p-11), 2) / 3 +
                            std::pow(row.score_noise, 2);
  const double floor =
      1e-3 * of_weights * (squares > 0 ? squares : expected) / lit + smallest * smallest;
  for (size_t column = 0; column < columns; ++column) {
    const double variance = of_output * own[column] + floor + growth * underflow[column] +
                            of_weights * (own[column] + growth * keywise[column]);
    row.precision.push_back(1 / (variance * lit));
  }
}

Row RowReader::Read(int64_t index) {
  const auto length =
      static_cast<uint64_t>(problem_.requests[RequestOf(index / problem_.heads)].length);
  const auto affordable = static_cast<int>(std::bit_floor(kMostValueElements / (length + 1)));
  Row row = Reference(index, std::min(std::max(affordable, kFewestColumns), problem_.value_width));
  row.channels.resize(problem_.value_width);
  outputs_.out.ReadElements(index, row.channels);
  std::vector<float> folded(row.list->Columns());
  Fold(row.channels, folded);
  row.out.assign(folded.begin(), folded.end());
  row.score_noise = ScoreNoise(row);
  AddPrecision(row);
  row.error = row.Misfit(row.reference);
  return row;
}

}  // namespace lastbit::symptoms
