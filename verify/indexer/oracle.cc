#include "verify/indexer/oracle.h"

#include <cmath>

#include "support/parallel.h"
#include "support/simd.h"
#include "verify/attention/budget/oracle_kernels.h"

namespace lastbit {
namespace {

constexpr int kLaneStep = 16;
constexpr int kKeysAtOnce = 16;
constexpr int64_t kKeysPerTask = 1024;

// A token's heads, side by side in lanes.
struct Heads {
  int lanes;
  Array<double> queries;  // [width][lanes]
  Array<double> weights;
};

Heads HeadsOf(const IndexerProblem& problem, int64_t token) {
  const int lanes = (problem.heads + kLaneStep - 1) / kLaneStep * kLaneStep;
  Heads heads{lanes, Array<double>(int64_t{lanes} * problem.width), Array<double>(lanes)};
  for (int head = 0; head < problem.heads; ++head) {
    heads.weights[head] = problem.weights[token * problem.heads + head];
    const float* query = problem.Query(token, head);
    for (int k = 0; k < problem.width; ++k) heads.queries[k * lanes + head] = query[k];
  }
  return heads;
}

LogitSums SumHeads(const Heads& heads, const double* dots, double scale) {
  constexpr int kChains = 4;  // Independent sums, which the compiler can vectorise.
  double value[kChains] = {};
  double magnitude[kChains] = {};
  double squares[kChains] = {};
  for (int head = 0; head < heads.lanes; head += kChains) {
    for (int i = 0; i < kChains; ++i) {
      const double twice = heads.weights[head + i] * (dots[head + i] + std::fabs(dots[head + i]));
      value[i] += twice;
      magnitude[i] += std::fabs(twice);
      squares[i] += twice * twice;
    }
  }
  const auto total = [](const double* sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
  const double half = scale / 2;
  return {total(value) * half, total(magnitude) * std::fabs(half), total(squares) * half * half};
}

}  // namespace

std::vector<LogitSums> ReferenceLogits(const IndexerProblem& problem, int64_t token, int threads) {
  const KeySpan& span = problem.spans[token];
  const Heads heads = HeadsOf(problem, token);
  const size_t width = problem.width;
  std::vector<LogitSums> logits(span.Length());
  ParallelFor((span.Length() + kKeysPerTask - 1) / kKeysPerTask, threads, [&](int64_t task) {
    Array<float> stored(kKeysAtOnce * width);
    Array<double> keys(stored.size());
    Array<double> dots(int64_t{kKeysAtOnce} * heads.lanes);
    std::array<float, kKeysAtOnce> scales = {};
    const int64_t end = std::min(span.Length(), (task + 1) * kKeysPerTask);
    for (int64_t first = task * kKeysPerTask; first < end; first += kKeysAtOnce) {
      const int count = static_cast<int>(std::min<int64_t>(kKeysAtOnce, end - first));
      for (int key = 0; key < count; ++key) {
        scales[key] = problem.ReadKey(span, span.begin + first + key, {&stored[key * width], width});
      }
      Widen({stored.data(), count * width}, nullptr, keys.data());
      std::fill(dots.begin(), dots.end(), 0);
      MultiplyAdd({heads.lanes, problem.width, count, problem.width, 1}, heads.queries.data(),
                  keys.data(), dots.data());
      for (int64_t key = 0; key < count; ++key) {
        logits[first + key] = SumHeads(heads, &dots[key * heads.lanes], scales[key]);
      }
    }
  });
  return logits;
}

}  // namespace lastbit
