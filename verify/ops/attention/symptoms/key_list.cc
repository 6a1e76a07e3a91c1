#include "verify/ops/attention/symptoms/key_list.h"

#include <array>
#include <cmath>
#include <numeric>

#include "numerics/convert.h"
#include "support/simd.h"

namespace lastbit::symptoms {
namespace {

constexpr int64_t kMostHeldElements = 1 << 22;

double DotOf(std::span<const float> query, const float* key) {
  constexpr size_t kLanes = 16;
  std::array<double, kLanes> sums = {};
  const size_t whole = query.size() / kLanes * kLanes;
  Vectorized([&] {
    for (size_t i = 0; i < whole; i += kLanes) {
#pragma omp simd
      for (size_t lane = 0; lane < kLanes; ++lane)
        sums[lane] += double{query[i + lane]} * key[i + lane];
    }
  });
  for (size_t i = whole; i < query.size(); ++i) sums[0] += double{query[i]} * key[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace

void Fold(std::span<const float> channels, std::span<float> columns) {
  for (size_t first = 0; first < channels.size(); first += columns.size()) {
    const size_t count = std::min(columns.size(), channels.size() - first);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) columns[i] += channels[first + i];
  }
}

KeyList::KeyList(const AttentionProblem& problem, Dequantization form, const Request& request,
                 int kv_head, int columns)
    : problem_(problem), form_(form), columns_(columns) {
  const bool has_tail = !problem.sparse && problem.form != CacheForm::kExpanded;
  for (int64_t at = 0; at < request.length || (has_tail && at % request.page_size != 0); ++at) {
    const int64_t slot = request.Slot(at);
    rows_.push_back(slot == kNoKey ? kNoKey : slot * problem.kv_heads + kv_head);
  }
  const size_t width = problem.qk_width;
  const bool holds_keys = Size() * problem.qk_width <= kMostHeldElements;
  spoilt_.resize(Size());
  values_.resize(Size() * columns);
  keys_.resize(holds_keys ? Size() * width : 0);
  std::vector<float> spare_key(width);
  std::vector<float> value(problem.value_width);
  for (int64_t at = 0; at < Size(); ++at) {
    if (IsHole(at)) continue;
    const std::span key = holds_keys ? std::span(keys_).subspan(at * width, width) : spare_key;
    problem.keys.ReadOperands(rows_[at], form, problem.query_format, key);
    problem.values.ReadOperands(rows_[at], form, problem.query_format, value);
    spoilt_[at] = std::isinf(LargestMagnitude(key)) || std::isinf(LargestMagnitude(value));
    if (!spoilt_[at]) Fold(value, std::span(values_).subspan(at * columns, columns));
  }
}

double KeyList::ScaleOf(const RowSource& source, int64_t position, int kv_head) const {
  const RowPart& part = source.parts.front();
  if (IsHole(position) || part.HasScalesFor(ScaleReach::kGroup)) return 1;
  return part.ScaleOfRow(rows_[position] / problem_.kv_heads * problem_.kv_heads + kv_head);
}

double KeyList::KeyScale(int64_t position, int kv_head) const {
  return ScaleOf(problem_.keys, position, kv_head);
}

double KeyList::ValueScale(int64_t position, int kv_head) const {
  return ScaleOf(problem_.values, position, kv_head);
}

Numbers KeyList::Dots(std::span<const float> query) const {
  Numbers dots(Size(), NAN);
  std::vector<float> key(problem_.qk_width);
  for (int64_t at = 0; at < Size(); ++at) {
    if (IsHole(at) || IsSpoilt(at)) continue;
    if (!HoldsKeys()) problem_.keys.ReadOperands(rows_[at], form_, problem_.query_format, key);
    dots[at] = DotOf(query, HoldsKeys() ? &keys_[at * problem_.qk_width] : key.data());
  }
  return dots;
}

}  // namespace lastbit::symptoms
