// An fp8 row is nearly all multiples of one small power of two. Those parts are multiplied as
// 16-bit integers, several times faster than in fp64, and the few remainders are added in fp64.
#include "verify/indexer/oracle.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "emulator/attention/resolve_parts.h"
#include "emulator/case/arrays.h"
#include "numerics/convert.h"
#include "support/parallel.h"
#include "support/simd.h"
#include "verify/indexer/integer_product.h"

namespace lastbit {
namespace {

constexpr int64_t kBlocksPerTask = 128;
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
  const int count = static_cast<int>(values.size());
  alignas(64) std::array<int16_t, kWidestRow> inexact;
  Vectorized([count, scale, multiples, from = values.data(), flags = inexact.data()] {
#pragma omp simd
    for (int i = 0; i < count; ++i) {
      const auto whole = static_cast<int32_t>(from[i] * scale);
      multiples[i] = static_cast<int16_t>(whole);
      flags[i] = static_cast<float>(whole) != from[i] * scale ? 1 : 0;
    }
  });
  for (int first = 0; first < count; first += 4) {
    uint64_t flags = 0;
    std::memcpy(&flags, &inexact[first], sizeof flags);
    for (; flags != 0; flags &= flags - 1) {
      const int i = first + std::countr_zero(flags) / 16;
      remainders.push_back({row, i, values[i] - multiples[i] * Pow2(-shift)});
    }
  }
  return Pow2(-shift);
}

int DepthOf(const IndexerProblem& problem) { return CeilDivide(problem.width, kRun) * kRun; }

// So that no sum of products overflows.
double LimitOf(int depth) { return std::floor(std::sqrt(double{INT32_MAX} / depth)); }

}  // namespace

// The columns of one block, which starts at a multiple of kProductKeys.
struct IndexerOracle::Keys {
  Array<int16_t> multiples;  // [keys][depth]
  std::array<double, kProductKeys> steps = {};
  std::array<double, kProductKeys> scales = {};
  std::vector<Remainder> remainders;

  // Columns that are not `used` may hold NaN, and are not read.
  template <typename Used>
  void Read(const IndexerProblem& problem, const KeySpan& span, int64_t block, const Used& used) {
    const int depth = DepthOf(problem);
    const double limit = LimitOf(depth);
    alignas(64) std::array<float, kWidestRow> storage;
    const auto key = std::span(storage).first(depth);
    std::fill(key.begin() + problem.width, key.end(), 0);
    multiples.resize(kProductKeys * depth);
    remainders.clear();
    for (int i = 0; i < kProductKeys; ++i) {
      const int64_t column = block * kProductKeys + i;
      if (!used(column)) continue;
      scales[i] = problem.ReadKey(span, column, key.first(problem.width));
      steps[i] = Split(key, limit, i, &multiples[i * depth], remainders);
    }
  }
};

namespace {

using Keys = IndexerOracle::Keys;

// A group of a token's heads, side by side in lanes.
struct Heads {
  Array<int16_t> multiples;  // [depth / 2][lanes][2]
  Array<double> queries;     // [depth][lanes]
  std::array<double, kProductLanes> steps = {};
  std::array<double, kProductLanes> weights = {};
  std::vector<Remainder> remainders;
};

class Token {
 public:
  Token(const IndexerProblem& problem, int64_t token)
      : depth_(DepthOf(problem)), groups_(CeilDivide(problem.heads, kProductLanes)) {
    std::vector<float> query(depth_);
    std::vector<int16_t> multiples(depth_);
    for (int head = 0; head < problem.heads; ++head) {
      Heads& group = groups_[head / kProductLanes];
      const int lane = head % kProductLanes;
      group.multiples.resize(depth_ * kProductLanes);
      group.queries.resize(depth_ * kProductLanes);
      std::copy_n(problem.Query(token, head), problem.width, query.begin());
      group.weights[lane] = problem.weights[token * problem.heads + head];
      group.steps[lane] = Split(query, LimitOf(depth_), lane, multiples.data(), group.remainders);
      for (int k = 0; k < depth_; ++k) {
        group.multiples[(k / 2 * kProductLanes + lane) * 2 + k % 2] = multiples[k];
        group.queries[k * kProductLanes + lane] = query[k];
      }
    }
  }

  void AddLogits(const Keys& keys, std::span<LogitSums> logits) const {
    for (const Heads& group : groups_) AddHeads(group, keys, logits);
  }

 private:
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

  int depth_;
  std::vector<Heads> groups_;
};

// Calls `visit(first, end)` for runs of the blocks [first, end).
template <typename Visit>
void ForBlocks(int64_t first, int64_t end, int threads, const Visit& visit) {
  ParallelFor(CeilDivide(end - first, kBlocksPerTask), threads, [&](int64_t task) {
    visit(first + task * kBlocksPerTask, std::min(end, first + (task + 1) * kBlocksPerTask));
  });
}

}  // namespace

IndexerOracle::IndexerOracle(const IndexerProblem& problem, int threads) : problem_(problem) {
  if (problem.page_size > 0 || problem.tokens < 2) return;
  std::vector<int64_t> readers(CeilDivide(problem.columns, kProductKeys) * kProductKeys + 1);
  for (const KeySpan& span : problem.spans) {
    ++readers[span.begin];
    --readers[span.end];
  }
  std::partial_sum(readers.begin(), readers.end(), readers.begin());
  prepared_.resize(readers.size() / kProductKeys);
  ForBlocks(0, std::ssize(prepared_), threads, [&](int64_t first, int64_t end) {
    for (int64_t block = first; block < end; ++block) {
      prepared_[block].Read(problem, {}, block,
                            [&](int64_t column) { return readers[column] > 0; });
    }
  });
}

IndexerOracle::~IndexerOracle() = default;

std::vector<LogitSums> IndexerOracle::Logits(int64_t token, int threads) const {
  const KeySpan& span = problem_.spans[token];
  if (span.Length() == 0) return {};
  const Token heads(problem_, token);
  const int64_t first_block = span.begin / kProductKeys;
  const int64_t end_block = CeilDivide(span.end, kProductKeys);
  std::vector<LogitSums> logits((end_block - first_block) * kProductKeys);
  const auto in_span = [&](int64_t column) { return column >= span.begin && column < span.end; };
  ForBlocks(first_block, end_block, threads, [&](int64_t first, int64_t end) {
    Keys own;
    for (int64_t block = first; block < end; ++block) {
      if (prepared_.empty()) own.Read(problem_, span, block, in_span);
      heads.AddLogits(
          prepared_.empty() ? own : prepared_[block],
          std::span(logits).subspan((block - first_block) * kProductKeys, kProductKeys));
    }
  });
  logits.erase(logits.begin(), logits.begin() + span.begin % kProductKeys);
  logits.resize(span.Length());
  return logits;
}

}  // namespace lastbit
