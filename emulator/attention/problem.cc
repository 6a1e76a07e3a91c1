#include "emulator/attention/problem.h"

#include <cmath>

#include "numerics/convert.h"

namespace lastbit {
namespace {

// `describe` names the row, and is called only to refuse it.
template <typename Describe>
void RequireFiniteRow(const RowSource& source, int64_t index, Dequantization form,
                      const Format& rounded_to, std::span<float> row, const Describe& describe) {
  source.ReadOperands(index, form, rounded_to, row);
  if (std::isfinite(LargestMagnitude(row))) return;
  auto element = std::find_if(row.begin(), row.end(), [](float x) { return !std::isfinite(x); });
  auto offset = element - row.begin();
  auto part = source.parts.begin();
  for (; offset >= part->width; ++part) offset -= part->width;
  Refuse("tensor '{}' holds {}{} in {}, element {}: a row uses it, so there is no right answer",
         index < part->rows.own_rows ? part->tensor : "extra_kv_cache",
         std::isnan(*element) ? "NaN" : "infinity", source.IsScaled() ? " (once scaled)" : "",
         describe(), offset);
}

}  // namespace

void RoundToOutput(const AttentionProblem& problem, Rounding mode, std::span<float> results) {
  if (!problem.fp8_out) return RoundArray(results, problem.out_format, mode, Overflow::kNonFinite);
  problem.fp8_out->ToCodes(results);
  problem.fp8_out->FromCodes(results);
}

void RowTile::Cover(const std::array<KeyRange, kTileRows>& spans) {
  // Runs of keys then lie as they do in the list, where kernels cut their tiles.
  constexpr int64_t kAlignment = 64;
  int64_t begin = INT64_MAX;
  for (const KeyRange& span : spans) {
    if (span.Size() > 0) begin = std::min(begin, span.begin);
  }
  if (begin == INT64_MAX) begin = 0;
  start = begin % kAlignment;
  origin = begin - start;
  for (int lane = 0; lane < kTileRows; ++lane) {
    const bool empty = spans[lane].Size() <= 0;
    first[lane] = empty ? 0 : spans[lane].begin - origin;
    visible[lane] = empty ? 0 : spans[lane].end - origin;
  }
  length = std::ranges::max(visible);
}

bool AnyRowSees(const AttentionProblem& problem, const RowTile& tile, int64_t position) {
  for (int lane = 0; lane < tile.size; ++lane) {
    if (Sees(problem, tile, lane, position)) return true;
  }
  return false;
}

std::vector<bool> SeenPositions(const AttentionProblem& problem, const Request& request) {
  const Visibility& rules = problem.visibility;
  std::vector<bool> seen(request.length);
  int64_t covered = 0;  // Bands only move forward.
  for (int64_t token = request.first_token; token < request.first_token + request.tokens; ++token) {
    const KeyRange band = rules.Band(request, token);
    for (int head = 0; head < rules.mask.heads; ++head) {
      for (int64_t at = std::max(band.begin, covered); at < band.end; ++at) {
        if (!rules.Masks(token, head, at)) seen[at] = true;
      }
    }
    if (!rules.mask && band.Size() > 0) covered = band.end;
  }
  return seen;
}

void ForEachRowTile(const AttentionProblem& problem,
                    const std::function<void(const RowTile&)>& visit) {
  const int group = problem.heads / problem.kv_heads;
  const bool heads_see_alike = problem.visibility.mask.heads == 1;
  std::vector<RowTile> of_head;
  for (int64_t index = 0; index < std::ssize(problem.requests); ++index) {
    const Request& request = problem.requests[index];
    const int64_t rows = request.tokens * group;
    for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      if (kv_head > 0 && heads_see_alike) {
        for (RowTile& tile : of_head) {
          ++tile.kv_head;
          for (int lane = 0; lane < tile.size; ++lane) tile.rows[lane] += group;
          visit(tile);
        }
        continue;
      }
      of_head.clear();
      int64_t token = request.first_token;
      int member = 0;
      for (int64_t first = 0; first < rows; first += kTileRows) {
        RowTile tile{.request = index,
                     .kv_head = kv_head,
                     .size = static_cast<int>(std::min<int64_t>(rows - first, kTileRows))};
        std::array<KeyRange, kTileRows> spans;
        for (int lane = 0; lane < tile.size; ++lane) {
          const int head = kv_head * group + member;
          tile.rows[lane] = token * problem.heads + head;
          const bool as_before = lane > 0 && member > 0 && heads_see_alike;
          spans[lane] = as_before ? spans[lane - 1] : problem.visibility.Span(request, token, head);
          if (++member < group) continue;
          member = 0;
          ++token;
        }
        tile.Cover(spans);
        visit(tile);
        if (heads_see_alike && problem.kv_heads > 1) of_head.push_back(tile);
      }
    }
  }
}

std::vector<RowTile> RowTiles(const AttentionProblem& problem) {
  std::vector<RowTile> tiles;
  tiles.reserve(problem.Rows() / kTileRows + problem.requests.size() * problem.kv_heads);
  ForEachRowTile(problem, [&](const RowTile& tile) { tiles.push_back(tile); });
  return tiles;
}

std::vector<int64_t> TileCosts(const AttentionProblem& problem, std::span<const RowTile> tiles) {
  std::vector<int64_t> costs;
  for (const RowTile& tile : tiles) {
    costs.push_back((tile.length + 1) * kTileRows * (problem.qk_width + problem.value_width));
  }
  return costs;
}

void RequireFiniteOperands(const AttentionProblem& problem, const RowTile& tile,
                           Dequantization form) {
  std::vector<float> key(problem.qk_width);
  std::vector<float> value(problem.value_width);
  int64_t first_key = tile.length;
  for (int64_t position = 0; position < tile.length; ++position) {
    const int64_t row = KeyRow(problem, tile, position);
    if (row == kNoKey) continue;
    PrefetchAhead(problem, tile, problem.keys, position);
    first_key = std::min(first_key, position);
    const auto describe = [&] {
      const int64_t slot = row / problem.kv_heads;
      return Text("slot {} (key {} of request {})",
                  slot < problem.Slots() ? slot : slot - problem.Slots(), tile.origin + position,
                  tile.request);
    };
    RequireFiniteRow(problem.keys, row, form, problem.query_format, key, describe);
    RequireFiniteRow(problem.values, row, form, problem.query_format, value, describe);
  }
  for (int lane = 0; lane < tile.size; ++lane) {
    if (tile.visible[lane] <= first_key) continue;  // A row with no keys never uses its query.
    const int64_t row = tile.rows[lane];
    RequireFiniteRow(problem.queries, row, Dequantization::kExact, kFp32, key, [&] {
      return Text("token {}, head {}", row / problem.heads, row % problem.heads);
    });
  }
}

}  // namespace lastbit
