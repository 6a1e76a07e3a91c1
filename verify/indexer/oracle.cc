// An fp8 row is nearly all multiples of one small power of two. Those parts are multiplied as
// 16-bit integers, several times faster than in fp64, and the few remainders are added in fp64.
#include "verify/indexer/oracle.h"

#include <cmath>

#include "emulator/case/arrays.h"
#include "numerics/convert.h"
#include "support/parallel.h"
#include "support/simd.h"
#include "verify/indexer/integer_product.h"

namespace lastbit {
namespace {

constexpr int64_t kKeysPerTask = 1024;
constexpr int kRun = 16;  // Rows are padded to whole runs.

struct Remainder {
  int row;
  int index;
  double value;
};

// Splits `values` into whole multiples of the returned step, and remainders. No multiple is above
// `limit`.
double Split(std::span<const float> values, double limit, int row, int16_t* multiples,
             std::vector<Remainder>& remainders) {
  const float largest = LargestMagnitude(values);
  const int shift = largest == 0 ? 0 : ExponentOf(limit / largest);
  const auto scale = static_cast<float>(Pow2(shift));
  Vectorized([&] {
    for (size_t first = 0; first < values.size(); first += kRun) {
      const float* run = &values[first];
      int inexact = 0;
#pragma omp simd reduction(| : inexact)
      for (int i = 0; i < kRun; ++i) {
        const auto whole = static_cast<int32_t>(run[i] * scale);
        multiples[first + i] = static_cast<int16_t>(whole);
        inexact |= static_cast<float>(whole) != run[i] * scale ? 1 : 0;
      }
      for (int i = 0; inexact != 0 && i < kRun; ++i) {
        const double rest = run[i] - multiples[first + i] * Pow2(-shift);
        if (rest != 0) remainders.push_back({row, static_cast<int>(first) + i, rest});
      }
    }
  });
  return Pow2(-shift);
}

// A group of a token's heads, side by side in lanes.
struct Heads {
  Array<int16_t> multiples;  // [depth / 2][lanes][2]
  Array<double> queries;     // [depth][lanes]
  std::array<double, kProductLanes> steps = {};
  std::array<double, kProductLanes> weights = {};
  std::vector<Remainder> remainders;
};

class Oracle {
 public:
  Oracle(const IndexerProblem& problem, int64_t token)
      : problem_(problem),
        span_(problem.spans[token]),
        depth_(CeilDivide(problem.width, kRun) * kRun),
        limit_(std::floor(std::sqrt(double{INT32_MAX} / depth_))),
        groups_(CeilDivide(problem.heads, kProductLanes)) {
    std::vector<float> query(depth_);
    std::vector<int16_t> multiples(depth_);
    for (int head = 0; head < problem.heads; ++head) {
      Heads& group = groups_[head / kProductLanes];
      const int lane = head % kProductLanes;
      group.multiples.resize(depth_ * kProductLanes);
      group.queries.resize(depth_ * kProductLanes);
      std::copy_n(problem.Query(token, head), problem.width, query.begin());
      group.weights[lane] = problem.weights[token * problem.heads + head];
      group.steps[lane] = Split(query, limit_, lane, multiples.data(), group.remainders);
      for (int k = 0; k < depth_; ++k) {
        group.multiples[(k / 2 * kProductLanes + lane) * 2 + k % 2] = multiples[k];
        group.queries[k * kProductLanes + lane] = query[k];
      }
    }
  }

  // `first` is the position of `logits[0]`.
  void Fill(int64_t first, std::span<LogitSums> logits) const {
    Array<float> key(depth_);
    Keys keys;
    keys.multiples.resize(kProductKeys * depth_);
    for (int64_t done = 0; done < std::ssize(logits); done += kProductKeys) {
      const int64_t count = std::min<int64_t>(kProductKeys, std::ssize(logits) - done);
      keys.remainders.clear();
      for (int i = 0; i < count; ++i) {
        keys.scales[i] = problem_.ReadKey(span_, span_.begin + first + done + i,
                                          std::span(key).first(problem_.width));
        keys.steps[i] = Split(key, limit_, i, &keys.multiples[i * depth_], keys.remainders);
      }
      for (const Heads& group : groups_) AddHeads(group, keys, logits.subspan(done, count));
    }
  }

 private:
  struct Keys {
    Array<int16_t> multiples;  // [keys][depth]
    std::array<double, kProductKeys> steps = {};
    std::array<double, kProductKeys> scales = {};
    std::vector<Remainder> remainders;
  };

  void AddHeads(const Heads& group, const Keys& keys, std::span<LogitSums> logits) const {
    alignas(64) int32_t whole[kProductKeys * kProductLanes];
    MultiplyPairs(depth_ / 2, group.multiples.data(), keys.multiples.data(), whole);
    Vectorized([&] {
      alignas(64) double dots[kProductKeys][kProductLanes];
      for (int key = 0; key < kProductKeys; ++key) {
#pragma omp simd
        for (int lane = 0; lane < kProductLanes; ++lane) {
          dots[key][lane] = whole[key * kProductLanes + lane] * group.steps[lane] * keys.steps[key];
        }
      }
      for (const auto& [key, k, value] : keys.remainders) {
        for (int lane = 0; lane < kProductLanes; ++lane) {
          dots[key][lane] += value * group.queries[k * kProductLanes + lane];
        }
      }
      for (const auto& [lane, k, value] : group.remainders) {
        for (int key = 0; key < kProductKeys; ++key) {
          dots[key][lane] += value * keys.steps[key] * keys.multiples[key * depth_ + k];
        }
      }
      for (size_t key = 0; key < logits.size(); ++key) {
        AddTerms(group, dots[key], keys.scales[key], logits[key]);
      }
    });
  }

  // In a fixed order, so that every target gives the same bits.
  static void AddTerms(const Heads& group, const double* dots, double scale, LogitSums& logit) {
    constexpr int kChains = 8;
    double value[kChains] = {};
    double magnitude[kChains] = {};
    double squares[kChains] = {};
    for (int lane = 0; lane < kProductLanes; lane += kChains) {
#pragma omp simd
      for (int i = 0; i < kChains; ++i) {
        const double twice = group.weights[lane + i] * (dots[lane + i] + std::fabs(dots[lane + i]));
        value[i] += twice;
        magnitude[i] += std::fabs(twice);
        squares[i] += twice * twice;
      }
    }
    const auto total = [](const double* x) {
      return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
    };
    const double half = scale / 2;
    logit.value += total(value) * half;
    logit.magnitude += total(magnitude) * std::fabs(half);
    logit.squares += total(squares) * half * half;
  }

  const IndexerProblem& problem_;
  const KeySpan& span_;
  int depth_;
  double limit_;  // So that no sum of products overflows.
  std::vector<Heads> groups_;
};

}  // namespace

std::vector<LogitSums> ReferenceLogits(const IndexerProblem& problem, int64_t token, int threads) {
  std::vector<LogitSums> logits(problem.spans[token].Length());
  if (logits.empty()) return logits;
  const Oracle oracle(problem, token);
  ParallelFor(CeilDivide(std::ssize(logits), kKeysPerTask), threads, [&](int64_t task) {
    const int64_t first = task * kKeysPerTask;
    oracle.Fill(first, std::span(logits).subspan(
                           first, std::min(kKeysPerTask, std::ssize(logits) - first)));
  });
  return logits;
}

}  // namespace lastbit
