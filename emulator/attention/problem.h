// An attention call with every layout and index dialect resolved into "the keys that this row
// sees". Nothing downstream knows about pages.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "emulator/attention/fp8_output.h"
#include "emulator/attention/rules.h"
#include "emulator/cache/kv_cache.h"
#include "numerics/tile_product.h"

namespace lastbit {

enum class LseBase { kE, kTwo };
constexpr auto NamesOf(LseBase) { return Names("e", "2"); }

enum class LseSink { kIncluded, kExcluded };
constexpr auto NamesOf(LseSink) { return Names("included", "excluded"); }

inline constexpr int64_t kNoKey = -1;

// Consecutive query tokens and the list of keys that they share. With top-k indices, each token is
// a request, and positions in its list may hold no key.
struct Request {
  int64_t first_token = 0;
  int64_t tokens = 0;
  int64_t length = 0;  // Positions in the list.
  int64_t page_size = 1;
  std::vector<int64_t> page_starts;   // The slot of each page's first key, or kNoKey.
  std::vector<int64_t> split_starts;  // As recorded in the case; empty if not.
  int64_t first_listed = 0;  // Where `page_starts` begins. Not 0 only in a piece of a list.

  // The cache slot at `position`, or kNoKey.
  int64_t Slot(int64_t position) const {
    const int64_t listed = position - first_listed;
    return page_starts[listed / page_size] + listed % page_size;
  }
};

struct RowPlace {
  int64_t token;
  int head;
};

// A cache, and the rows that read it.
struct AttentionProblem : KvCache {
  int64_t tokens = 0;
  int heads = 0;
  int64_t batch_queries = 0;  // Of each request, if the queries have a batch axis.
  int qk_width = 0;
  ScoreFunction score;
  Visibility visibility;
  bool sparse = false;  // The keys came as top-k lists.
  int64_t top_k = 0;    // The lists' width, which topk_length may cut short.
  // With a second cache, each token's two lengths. Its list is then the first one, holes up to
  // ExtraListStart, and the second one; and `top_k` is the most that this can come to.
  std::vector<std::array<int64_t, 2>> list_lengths;
  LseBase lse_base = LseBase::kE;
  LseSink lse_sink = LseSink::kIncluded;

  RowSource queries;  // Row token * heads + head.
  Format query_format = kBf16;
  Format out_format = kBf16;  // With `fp8_out`, the type that a result may have before it.
  std::optional<Fp8Output> fp8_out;
  std::vector<float> sinks;  // One a head, or none.
  std::vector<Request> requests;

  // Inputs of a split plan.
  std::optional<int64_t> num_kv_splits;
  std::optional<int64_t> processor_count;
  int64_t lists_per_request = 1;  // With top-k lists, the tokens of each request that was passed.

  std::vector<std::string> notes;  // What was assumed or ignored in reading the case.

  int64_t Rows() const { return tokens * heads; }

  // A faulty kernel's row of queries may be none, and then counts as the first.
  RowPlace PlaceOf(int64_t row) const {
    row = std::max<int64_t>(row, 0);
    return {row / heads, static_cast<int>(row % heads)};
  }

  // `token` sees no position of its request's list from this one on.
  int64_t Visible(const Request& request, int64_t token) const {
    return visibility.End(request, token);
  }
};

// As in FlashMLA, the first list fills whole tiles of 64, and at least one.
constexpr int64_t ExtraListStart(int64_t first_length) {
  return std::max<int64_t>((first_length + 63) / 64, 1) * 64;
}

// Rounds results as the problem's output stores them.
void RoundToOutput(const AttentionProblem& problem, Rounding mode, std::span<float> results);

// Up to kTileRows (token, head) rows that read the same keys. Its positions count from `origin`,
// so that the keys behind a window cost nothing.
struct RowTile {
  int64_t request = 0;
  int kv_head = 0;
  int size = 0;
  int64_t length = 0;                           // No row sees a position from this one on.
  std::array<int64_t, kTileRows> rows = {};     // token * heads + head
  std::array<int64_t, kTileRows> visible = {};  // The same for each row; 0 if it sees none.
  std::array<int64_t, kTileRows> first = {};    // The first position that each row sees,
  int64_t start = 0;                            // and that any does.
  int64_t origin = 0;                           // A position of the request's list.

  // Sets all of the positions, from each row's span in the request's list.
  void Cover(const std::array<KeyRange, kTileRows>& spans);
  KeyRange SpanOf(int lane) const { return {origin + first[lane], origin + visible[lane]}; }
};

// Covers every row once, in order of request.
std::vector<RowTile> RowTiles(const AttentionProblem& problem);
// The same tiles, for callers that keep few of them.
void ForEachRowTile(const AttentionProblem& problem,
                    const std::function<void(const RowTile&)>& visit);

// The multiply-accumulates of each tile, for ForEachTask.
std::vector<int64_t> TileCosts(const AttentionProblem& problem, std::span<const RowTile> tiles);

// Whether the rules show a position of the tile to one of its rows.
inline bool Sees(const AttentionProblem& problem, const RowTile& tile, int lane, int64_t position) {
  if (position < tile.first[lane] || position >= tile.visible[lane]) return false;
  if (!problem.visibility.mask) return true;
  const auto [token, head] = problem.PlaceOf(tile.rows[lane]);
  return !problem.visibility.Masks(token, head, tile.origin + position);
}

bool AnyRowSees(const AttentionProblem& problem, const RowTile& tile, int64_t position);

// The row of `keys` and `values` at a position of the tile, or kNoKey. That includes a key which
// none of its rows sees, since it may hold NaN.
inline int64_t KeyRow(const AttentionProblem& problem, const RowTile& tile, int64_t position) {
  if (position < tile.start) return kNoKey;
  if (problem.visibility.mask && !AnyRowSees(problem, tile, position)) return kNoKey;
  const int64_t slot = problem.requests[tile.request].Slot(tile.origin + position);
  return slot == kNoKey ? kNoKey : slot * problem.kv_heads + tile.kv_head;
}

// For each position of the request's list, whether any of its rows sees it.
std::vector<bool> SeenPositions(const AttentionProblem& problem, const Request& request);

// Call when reading `position`: fetches a later row of `source` while this one is worked on.
inline void PrefetchAhead(const AttentionProblem& problem, const RowTile& tile,
                          const RowSource& source, int64_t position) {
  constexpr int64_t kDistance = 8;
  if (position + kDistance >= tile.length) return;
  const int64_t row = KeyRow(problem, tile, position + kDistance);
  if (row != kNoKey) source.Prefetch(row);
}

// Refuses NaN or infinity in any operand that a row of `tile` uses, saying where it is.
void RequireFiniteOperands(const AttentionProblem& problem, const RowTile& tile,
                           Dequantization form);

// What a kernel returned, as the values of `out_format` and `lse_format`.
struct AttentionOutputs {
  std::vector<float> out;  // [tokens][heads][value_width]
  std::vector<float> lse;  // [tokens][heads] in the problem's convention, or empty.
};

}  // namespace lastbit
