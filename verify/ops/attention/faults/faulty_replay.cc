#include "verify/ops/attention/faults/faulty_replay.h"

#include <algorithm>
#include <map>
#include <utility>

#include "emulator/attention/replay.h"
#include "numerics/convert.h"
#include "verify/engine/digest.h"
#include "verify/ops/attention/faults/gather.h"

namespace lastbit {
namespace {

constexpr size_t kMostRemembered = 4096;  // A state of 512 columns takes 32 KB.

// The emulator takes its product as a plain function, so the hooks have to wait for it here.
thread_local const FaultHooks* running_hooks = nullptr;

void MultiplyWithHooks(const TileProduct& product, float* sums) {
  const bool of_values = product.column_stride == 1 && product.depth_stride > 1;
  const bool of_scores = product.column_stride == running_hooks->problem.qk_width;
  if (of_values && running_hooks->value_product) return running_hooks->value_product(product, sums);
  if (of_scores && running_hooks->score_product) return running_hooks->score_product(product, sums);
  MultiplyTile(product, sums);
}

class Fingerprint {
 public:
  template <typename T>
  void Add(T value) {
    if constexpr (std::is_floating_point_v<T>) {
      Add(std::bit_cast<uint64_t>(static_cast<double>(value)));
    } else {
      digest_.Add(static_cast<uint64_t>(value));
    }
  }

  void Add(const RowSource& source) {
    for (const RowPart& part : source.parts) {
      Add(DTypeOf(part.format));
      Add(part.width);
      Add(part.scale.value_or(1));
      Add(part.rows.head_bytes);
      if (part.group_scales) {
        Add(part.group_scales->rows.inner_bytes);
        Add(part.group_scales->rows.head_bytes);
      }
    }
  }

  void Add(const ScoreFunction& score) {
    Add(score.scale);
    Add(score.softcap);
    for (const float slope : score.slopes) Add(slope);
  }

  uint64_t Value() const { return digest_.Value(); }

 private:
  Digest digest_;
};

// One split as a problem of its own: a list of cache rows, and how far each lane sees into it.
struct Piece {
  std::vector<int64_t> keys;
  RowTile rows;
  int64_t stride = 0;
};

class TileReplay {
 public:
  TileReplay(const CallContext& context, const FaultHooks& hooks, int kv_head, SplitMemo* memo,
             int threads)
      : context_(context),
        hooks_(hooks),
        operands_(hooks.problem, hooks.recipe, kv_head),
        setting_{hooks.problem,
                 hooks.recipe,
                 operands_,
                 {hooks.recipe, hooks.problem.score, operands_.folded},
                 MultiplyWithHooks},
        memo_(memo),
        threads_(threads) {}

  std::optional<AttentionOutputs> Run(const RowTile& tile) const {
    std::vector<RowView> views;
    for (int lane = 0; lane < tile.size; ++lane) views.push_back(ViewOf(tile, lane));
    AttentionOutputs outputs{std::vector<float>(views.size() * context_.problem.value_width),
                             std::vector<float>(views.size())};
    std::map<std::pair<int64_t, int>, std::vector<int>> lanes;  // By the keys that they read.
    for (int lane = 0; lane < tile.size; ++lane) {
      const int kv_head = hooks_.kv_head ? hooks_.kv_head(views[lane].head) : tile.kv_head;
      lanes[{views[lane].request, kv_head}].push_back(lane);
    }
    for (const auto& [keys, own] : lanes) {
      if (!RunRequest(keys.first, keys.second, views, own, outputs)) return std::nullopt;
    }
    return outputs;
  }

 private:
  RowView ViewOf(const RowTile& tile, int lane) const {
    const AttentionProblem& problem = context_.problem;
    const int64_t row = tile.rows[lane];
    const auto head = static_cast<int>(row % problem.heads);
    const int64_t token = row / problem.heads;
    const KeyRange span = problem.visibility.Span(problem.requests[tile.request], token, head);
    RowView view{token, head, tile.request, span.begin, span.end, row, std::nullopt};
    if (!problem.sinks.empty()) view.sink = problem.sinks[head];
    if (hooks_.view) hooks_.view(view);
    view.first = std::max<int64_t>(view.first, 0);
    view.visible = std::max<int64_t>(view.visible, 0);
    return view;
  }

  // The last split takes whatever the rows see past the request's end.
  std::vector<Split> SplitsOf(int64_t request, int64_t length) const {
    std::vector<Split> splits = context_.splits[request];
    for (Split& split : splits) {
      const bool dealt = split.stride > context_.recipe.tile;
      if (dealt || &split == &splits.back()) split.end = std::max(split.end, length);
      if (!dealt) split.stride = hooks_.recipe.tile;
    }
    if (hooks_.splits) hooks_.splits(request, splits);
    return splits;
  }

  Piece PieceOf(const RowTile& rows, const Split& whole) const {
    const Split split = WithinTile(whole, rows);
    Piece piece{{}, rows, split.stride};
    for (int64_t at = split.begin; at < std::min(split.end, rows.length); ++at) {
      const int64_t position = rows.origin + at;
      int64_t slot = context_.Slot(rows.request, position);
      if (hooks_.slot) slot = hooks_.slot(rows.request, position, slot);
      piece.keys.push_back(slot < 0 ? slot : slot * context_.problem.kv_heads + rows.kv_head);
    }
    RowTile& own = piece.rows;
    own.kv_head = 0;
    own.length = std::ssize(piece.keys);
    own.origin += split.begin;
    const auto rebase = [&](int64_t& at) {
      at = std::clamp<int64_t>(at - split.begin, 0, own.length);
    };
    rebase(own.start);
    std::ranges::for_each(own.first, rebase);
    std::ranges::for_each(own.visible, rebase);
    return piece;
  }

  uint64_t FingerprintOf(const Piece& piece) const {
    Fingerprint print;
    ForEachField(hooks_.recipe, [&](std::string_view key, auto value) {
      if (!key.starts_with("split_")) print.Add(value);
    });
    print.Add(hooks_.problem.score);

    print.Add(piece.rows.origin);
    print.Add(piece.rows.request);
    for (const int64_t first : piece.rows.first) print.Add(first);
    print.Add(hooks_.problem.queries);
    print.Add(hooks_.problem.keys);
    print.Add(hooks_.problem.values);
    print.Add(operands_.score_scale);
    print.Add(piece.stride);
    for (const int64_t row : piece.rows.rows) print.Add(row);
    for (const int64_t visible : piece.rows.visible) print.Add(visible);
    for (const int64_t key : piece.keys) print.Add(key);
    return print.Value();
  }

  SplitState Replay(Piece piece, const Array<float>& queries) const {
    AttentionProblem problem = hooks_.problem;
    problem.kv_heads = 1;
    if (hooks_.misread ||
        std::ranges::any_of(piece.keys, [](int64_t key) { return key < kNoKey; })) {
      const bool shared = problem.keys.parts.front().tensor == problem.values.parts.front().tensor;
      problem.keys = GatherRows(problem.keys, piece.keys, hooks_.misread);
      problem.values =
          shared ? problem.keys : GatherRows(problem.values, piece.keys, hooks_.misread);
      for (int64_t i = 0; i < piece.rows.length; ++i) {
        if (piece.keys[i] != kNoKey) piece.keys[i] = i;
      }
    }
    const Request& whole = context_.problem.requests[std::exchange(piece.rows.request, 0)];
    Request& own = problem.requests.emplace_back();
    own.first_token = whole.first_token;
    own.tokens = whole.tokens;
    own.length = whole.length;
    own.page_starts = std::move(piece.keys);
    own.first_listed = piece.rows.origin;
    const ReplaySetting setting{problem, hooks_.recipe, operands_, setting_.units,
                                setting_.multiply};
    const Split split{0, piece.rows.length, piece.stride};
    running_hooks = &hooks_;
    SplitState state = ReplaySplit(setting, piece.rows, queries, split);
    if (hooks_.state) hooks_.state({setting, piece.rows, queries, split}, state);
    return state;
  }

  Array<float> QueriesOf(const RowTile& rows) const {
    RowTile readable = rows;
    for (int lane = 0; lane < rows.size; ++lane) {
      if (rows.rows[lane] == kPoison) readable.visible[lane] = 0;
    }
    Array<float> queries = ReadQueries(hooks_.problem, hooks_.recipe, operands_, readable);
    for (int lane = 0; lane < rows.size; ++lane) {
      if (rows.rows[lane] == kPoison) queries[lane] = kGpuNan;
    }
    return queries;
  }

  std::optional<std::vector<SplitState>> StatesOf(const RowTile& rows,
                                                  std::span<const Split> splits) const {
    const bool own_tables =
        hooks_.problem.visibility.mask.entries != context_.problem.visibility.mask.entries ||
        hooks_.problem.score.bias.entries != context_.problem.score.bias.entries;
    const bool remembers = memo_ != nullptr && !own_tables && !hooks_.misread &&
                           !hooks_.score_product && !hooks_.value_product && !hooks_.state;
    std::vector<SplitState> states(splits.size());
    std::vector<uint64_t> prints(splits.size());
    std::vector<size_t> missing;
    int64_t keys = 0;
    for (size_t i = 0; i < splits.size(); ++i) {
      if (remembers) prints[i] = FingerprintOf(PieceOf(rows, splits[i]));
      if (remembers && memo_->states.contains(prints[i])) {
        states[i] = memo_->states[prints[i]];
        continue;
      }
      missing.push_back(i);
      const Split own = WithinTile(splits[i], rows);
      keys += std::max<int64_t>(std::min(own.end, rows.length) - own.begin, 0);
    }
    if (missing.empty()) return states;
    if (memo_ != nullptr && keys > memo_->keys_left) return std::nullopt;
    if (memo_ != nullptr) memo_->keys_left -= keys;
    const Array<float> queries = QueriesOf(rows);
    ParallelFor(std::ssize(missing), threads_, [&](int64_t i) {
      states[missing[i]] = Replay(PieceOf(rows, splits[missing[i]]), queries);
    });
    for (const size_t i : missing) {
      if (remembers && memo_->states.size() < kMostRemembered) memo_->states[prints[i]] = states[i];
    }
    return states;
  }

  // `lanes` read these keys.
  bool RunRequest(int64_t request, int kv_head, std::span<const RowView> views,
                  std::span<const int> lanes, AttentionOutputs& outputs) const {
    RowTile rows{.request = request, .kv_head = kv_head, .size = static_cast<int>(views.size())};
    std::array<KeyRange, kTileRows> spans;
    for (const int lane : lanes) {
      rows.rows[lane] = views[lane].query;
      spans[lane] = {views[lane].first, views[lane].visible};
    }
    rows.Cover(spans);
    const std::vector<Split> splits = SplitsOf(request, rows.origin + rows.length);
    const std::optional<std::vector<SplitState>> states = StatesOf(rows, splits);
    if (!states) return false;
    const size_t width = context_.problem.value_width;
    for (const int lane : lanes) {
      const std::span<float> out = std::span(outputs.out).subspan(lane * width, width);
      FinishedRow row{views[lane], setting_, splits, *states, lane, out, outputs.lse[lane]};
      row.lse = row.Finish(*states, row.view.sink, out);
      if (hooks_.finish) hooks_.finish(row);
      RoundToOutput(context_.problem, Rounding::kNearestEven, out);
    }
    return true;
  }

  const CallContext& context_;
  const FaultHooks& hooks_;
  OperandPlan operands_;
  ReplaySetting setting_;
  SplitMemo* memo_;
  int threads_;
};

// The tile of RowTiles that holds `row`, and the row's lane in it.
std::pair<RowTile, int> TileWith(const CallContext& context, int64_t row) {
  AttentionProblem alone = context.operands;
  const int64_t request = context.RequestOf(row / alone.heads);
  const Request& own = context.problem.requests[request];
  alone.requests = {{own.first_token, own.tokens, own.length, 1, {}, {}}};
  for (RowTile& tile : RowTiles(alone)) {
    tile.request = request;
    for (int lane = 0; lane < tile.size; ++lane) {
      if (tile.rows[lane] == row) return {tile, lane};
    }
  }
  throw std::logic_error("a row is in no tile");
}

}  // namespace

AttentionOutputs ReplayFaulty(const CallContext& context, const FaultHooks& hooks,
                              const Execution& execution) {
  AttentionOutputs outputs =
      GatherTiles(context.problem, execution, [&](const RowTile& tile, int threads) {
        return TileReplay(context, hooks, tile.kv_head, nullptr, threads).Run(tile).value();
      });
  const std::vector<float> computed = outputs.lse;
  for (int64_t row = 0; hooks.lse_source && row < context.problem.Rows(); ++row) {
    const int64_t source = hooks.lse_source(row);
    outputs.lse[row] = source == kPoison ? kGpuNan : computed[source];
  }
  return outputs;
}

std::optional<AttentionOutputs> ReplayFaultyTile(const CallContext& context,
                                                 const FaultHooks& hooks, const RowTile& tile,
                                                 SplitMemo& memo, int threads) {
  const auto replay = [&](const RowTile& own) {
    return TileReplay(context, hooks, own.kv_head, &memo, threads).Run(own);
  };
  std::optional<AttentionOutputs> outputs = replay(tile);
  for (int lane = 0; outputs && hooks.lse_source && lane < tile.size; ++lane) {
    const int64_t source = hooks.lse_source(tile.rows[lane]);
    if (source == kPoison) outputs->lse[lane] = kGpuNan;
    if (source == kPoison || source == tile.rows[lane]) continue;
    const auto [other_tile, other_lane] = TileWith(context, source);
    const std::optional<AttentionOutputs> other = replay(other_tile);
    if (!other) return std::nullopt;
    outputs->lse[lane] = other->lse[other_lane];
  }
  return outputs;
}

}  // namespace lastbit
