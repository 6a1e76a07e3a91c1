#include "verify/ops/attention/traits/sampled_call.h"

#include <cmath>

#include "emulator/attention/formed_queries.h"
#include "verify/engine/spread.h"

namespace lastbit {
namespace {

constexpr int64_t kSampledKeys = 8192;

CallTiles WithoutTiles(const Case& call, const Contract& contract) {
  CallTiles resolved{ResolveAttention(call, contract.conventions), {}, {}};
  resolved.outputs = ResolveOutputs(call, resolved.problem);
  return resolved;
}

}  // namespace

std::shared_ptr<const CallTiles> TellingTiles(const Case& call, const Contract& contract,
                                              std::span<const float> row_ratios, int rows) {
  constexpr double kTellingLength = 256;
  CallTiles all = WithoutTiles(call, contract);
  all.tiles = RowTiles(all.problem);
  std::erase_if(all.tiles, [](const RowTile& tile) { return tile.length == 0; });
  const auto dullness = [&](const RowTile& tile) {
    const auto passed = [&](int64_t row) { return row_ratios[row] <= 1; };
    return std::pair(
        !row_ratios.empty() && std::ranges::all_of(std::span(tile.rows).first(tile.size), passed),
        std::fabs(std::log(static_cast<double>(tile.length) / kTellingLength)));
  };
  std::ranges::stable_sort(all.tiles, {}, dullness);
  int64_t keys = 0;
  size_t kept = 0;
  for (; kept < all.tiles.size() && rows > 0; rows -= all.tiles[kept++].size) {
    keys += all.tiles[kept].length;
    if (kept > 0 && keys > kSampledKeys) break;
  }
  all.tiles.resize(kept);
  return std::make_shared<CallTiles>(std::move(all));
}

std::shared_ptr<const CallTiles> SpreadTiles(const Case& call, const Contract& contract) {
  constexpr int64_t kShare = 32;
  constexpr int64_t kMostTiles = 64;
  CallTiles some = WithoutTiles(call, contract);
  int64_t with_keys = 0;
  int64_t total = 0;
  ForEachRowTile(some.problem, [&](const RowTile& tile) {
    with_keys += tile.length > 0 ? 1 : 0;
    total += tile.length;
  });
  const int64_t affordable =
      with_keys * std::max(kSampledKeys, total / kShare) / std::max<int64_t>(total, 1);
  const std::vector<int64_t> chosen =
      Spread(with_keys, std::clamp<int64_t>(affordable, 1, kMostTiles));
  int64_t index = 0;
  ForEachRowTile(some.problem, [&](const RowTile& tile) {
    // The last tile with keys is the last that is chosen.
    if (tile.length > 0 && index++ == chosen[some.tiles.size()]) some.tiles.push_back(tile);
  });
  return std::make_shared<CallTiles>(std::move(some));
}

SampledCall::SampledCall(std::shared_ptr<const CallTiles> call, const QueryForm& query,
                         Dequantization form)
    : call_(std::move(call)),
      query_(Settled(query, call_->problem)),
      form_(form),
      formed_(call_, &call_->problem) {
  if (query_ != QueryForm()) {
    formed_ = std::make_shared<AttentionProblem>(WithFormedQueries(call_->problem, query_));
  }
  for (const RowTile& tile : call_->tiles)
    tiles_.emplace_back(*formed_, tile, call_->outputs, form);
}

double SampledCall::Misfit() const {
  const double floor = std::pow(Stored().out_format.UnitRoundoff() / 4, 2);
  double logs = 0;
  int rows = 0;
  for (const TileErrors& tile : tiles_) {
    for (const int lane : tile.Lanes()) {
      double errors = 0;
      double references = 0;
      for (size_t i = lane; i < tile.Output().size(); i += kTileRows) {
        const double error = tile.Output()[i] - tile.Reference()[i];
        errors += error * error;
        references += tile.Reference()[i] * tile.Reference()[i];
      }
      logs += std::log(errors / references + floor) / 2;
      ++rows;
    }
  }
  return rows == 0 ? INFINITY : std::exp(logs / rows);
}

double SampledCall::LseMisfit(LseBase base, LseSink sink) const {
  if (Outputs().lse.empty()) return 0;
  double squares = 0;
  int rows = 0;
  for (const TileErrors& tile : tiles_) {
    for (int lane = 0; lane < tile.Tile().size; ++lane) {
      const double error =
          Outputs().lse[tile.Tile().rows[lane]] - tile.ReferenceLse(lane, base, sink);
      if (!std::isfinite(error)) continue;
      squares += error * error;
      ++rows;
    }
  }
  return std::sqrt(squares / std::max(rows, 1));
}

SampledCall WithBestDequantization(SampledCall sample, const Contract& contract) {
  const Dequantization tried = sample.Form();
  for (const Dequantization form : DequantizationsToTry(contract, sample.Stored())) {
    if (form == tried) continue;
    SampledCall other = sample.With(form);
    if (other.Misfit() < sample.Misfit()) sample = std::move(other);
  }
  return sample;
}

SampledCall BestFitting(const std::shared_ptr<const CallTiles>& call, const Contract& contract) {
  SampledCall best(call, contract.query, DequantizationsToTry(contract, call->problem).front());
  if (best.Query() != QueryForm()) {
    SampledCall plain = best.With(QueryForm());
    if (plain.Misfit() < best.Misfit()) best = std::move(plain);
  }
  return WithBestDequantization(std::move(best), contract);
}

}  // namespace lastbit
