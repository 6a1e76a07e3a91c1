#include "verify/ops/attention/cuda/waves.h"

#include <algorithm>
#include <bit>

#include "emulator/case/arrays.h"
#include "support/interrupt.h"

namespace lastbit::cuda {
namespace {

constexpr size_t kMostWaveBytes = size_t{320} << 20;
// A study may be made at the same time as a verdict.
constexpr size_t kMostReferenceBytes = size_t{48} << 20;
constexpr int64_t kArrayAlignment = 256;

// Long enough to be worth writing out their sums, and short enough to give every processor some.
int ChunkLength(std::span<const WantedRows> tiles, int padded_width) {
  constexpr int64_t kAmpleBlocks = 1024;
  int64_t positions = 0;
  for (const WantedRows& wanted : tiles) positions += wanted.tile->length;
  const int64_t even = positions * (padded_width / kBlockChannels) / kAmpleBlocks;
  return static_cast<int>(
      std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(even, 128, 2048))));
}

// Enough for every processor to measure a part of the value chains.
int Stretches(std::span<const WantedRows> tiles, int width) {
  constexpr int64_t kProcessors = 128;
  constexpr int64_t kShortest = 512;
  const int64_t blocks = std::ssize(tiles) * CeilDivide(width, kWarp);
  if (blocks == 0 || blocks >= kProcessors) return 1;
  int64_t longest = 1;
  for (const WantedRows& wanted : tiles) longest = std::max(longest, wanted.tile->length);
  return static_cast<int>(std::min(kProcessors / blocks, CeilDivide(longest, kShortest)));
}

void AddChunks(const RowTile& tile, std::span<const int64_t> split_starts, int length,
               std::vector<Chunk>& chunks) {
  int begin = 0;
  for (size_t split = 0; split <= split_starts.size(); ++split) {
    const auto end = static_cast<int>(split < split_starts.size()
                                          ? std::min(split_starts[split] - tile.origin, tile.length)
                                          : tile.length);
    for (; begin < end; begin = chunks.back().end) {
      chunks.push_back({0, begin, std::min(begin + length, end), begin + length >= end});
    }
  }
}

int64_t PaddedLength(const RowTile& tile) {
  return CeilDivide(tile.length, kBlockKeys) * kBlockKeys;
}

// Its places in the wave's arrays are left at zero.
WaveTile Described(const WantedRows& wanted) {
  const RowTile& tile = *wanted.tile;
  WaveTile own = {};
  std::ranges::copy(tile.rows, own.rows.begin());
  std::ranges::copy(tile.first, own.first.begin());
  std::ranges::copy(tile.visible, own.visible.begin());
  own.wanted = wanted.lanes;
  own.request = static_cast<int>(tile.request);
  own.kv_head = tile.kv_head;
  own.size = tile.size;
  own.origin = static_cast<int>(tile.origin);
  own.start = static_cast<int>(tile.start);
  own.length = static_cast<int>(tile.length);
  own.padded = static_cast<int>(PaddedLength(tile));
  return own;
}

// The ending of the kernels that can read an operand.
std::string ReadingOf(const Operand& operand, const Precision& precision) {
  const auto all_are = [&](const Format& format) {
    return std::all_of(
        operand.parts.begin(), operand.parts.begin() + operand.count, [&](const Part& part) {
          return part.aligned && !part.scaled && part.width % 8 == 0 &&
                 part.codes.bits == format.Bits() && part.codes.max_code == format.MaxCode();
        });
  };
  if (all_are(kBf16) && precision.flush_below == 0) return "Bf16";
  return all_are(kFp16) ? "Fp16" : "Any";
}

}  // namespace

Waves::Waves(const DeviceCall& call, std::span<const WantedRows> tiles, const Standard& standard,
             Job job)
    : call_(call), tiles_(tiles), job_(job) {
  const AttentionProblem& problem = call.Problem();
  const Gpu& gpu = call.Device();
  wave_.call = call.Under(standard.form);
  wave_.precision = PrecisionOf(standard.contract, problem);
  wave_.narrow_roundoff = static_cast<float>(wave_.precision.weight_roundoff);
  wave_.narrow_truncation = static_cast<float>(wave_.precision.weight_truncation);
  wave_.output_rules = OutputRulesOf(problem, call.Outputs(), standard.contract);
  wave_.method = job == Job::kElements    ? MethodOf(standard.tier, standard.contract, problem)
                 : job == Job::kReference ? BudgetMethod::kWorstCase
                                          : BudgetMethod::kMeasured;
  wave_.tests_elements = job == Job::kElements;
  knows_splits_ = wave_.precision.max_splits == 1 ||
                  std::ranges::any_of(problem.requests, [](const Request& request) {
                    return !request.split_starts.empty();
                  });
  wave_.keeps_partials =
      wave_.method != BudgetMethod::kWorstCase && wave_.precision.narrows_partials &&
      std::ranges::any_of(problem.requests,
                          [](const Request& request) { return request.split_starts.size() > 1; });

  wave_.chunk_length = ChunkLength(tiles, wave_.call.padded_width);
  wave_.stretches = Stretches(tiles, wave_.call.width);
  states_.emplace(gpu, tiles.size());
  for (size_t most = job == Job::kReference ? kMostReferenceBytes : kMostWaveBytes; !room_;) {
    Plan(most);
    wave_bytes_ = 0;
    int64_t summaries = 0;
    for (const Extent& extent : extents_) {
      wave_bytes_ = std::max(wave_bytes_, LayOut(extent, nullptr));
      summaries += CeilDivide(extent.tiles * kTileRows, kSummaryRows);
    }
    summaries_.emplace(gpu, summaries);
    const bool has_huge_tile = wave_bytes_ > most + most / 8;
    streams_ = extents_.size() > 1 && !has_huge_tile ? 2 : 1;
    try {
      room_.emplace(gpu, streams_ * wave_bytes_);
    } catch (const OutOfGpuMemory&) {
      if (wave_bytes_ > 2 * most) throw;
      most = std::min(wave_bytes_, most) / 2;
    }
  }
  states_->Clear();
}

// Appends the tile's chunks.
Waves::Extent Waves::Cut(const WantedRows& wanted, std::vector<Chunk>& chunks) const {
  const RowTile& tile = *wanted.tile;
  const int64_t before = std::ssize(chunks);
  AddChunks(tile, call_.Problem().requests[tile.request].split_starts, wave_.chunk_length, chunks);
  const int64_t count = std::ssize(chunks) - before;
  const int64_t rows = tile.size;
  return {1,
          count,
          PaddedLength(tile),
          rows * PaddedLength(tile),
          rows * count * wave_.call.padded_width,
          rows * wave_.call.width,
          std::popcount(wanted.lanes)};
}

void Waves::Plan(size_t most_bytes) {
  Extent costs;
  for (const auto count : kCounts) {
    Extent many;
    many.*count = kArrayAlignment;
    costs.*count = CeilDivide(static_cast<int64_t>(LayOut(many, nullptr)), kArrayAlignment);
  }
  extents_.clear();
  size_t bytes = 0;
  std::vector<Chunk> chunks;
  for (const WantedRows& wanted : tiles_) {
    chunks.clear();
    const Extent own = Cut(wanted, chunks);
    size_t own_bytes = 0;
    for (const auto count : kCounts) own_bytes += own.*count * costs.*count;
    if (extents_.empty() || bytes + own_bytes > most_bytes) {
      extents_.emplace_back();
      bytes = 0;
    }
    for (const auto count : kCounts) extents_.back().*count += own.*count;
    bytes += own_bytes;
  }
}

// Each wave is described just before it is launched, while the GPU works on the ones before.
void Waves::Describe() const {
  std::vector<WaveTile> tiles;
  tiles.reserve(wave_.tile_count);
  std::vector<Chunk> chunks;
  Extent before;
  for (const WantedRows& wanted : tiles_.subspan(wave_.first_tile, wave_.tile_count)) {
    const Extent own = Cut(wanted, chunks);
    for (Chunk& chunk : std::span(chunks).last(own.chunks))
      chunk.tile = static_cast<int>(before.tiles);
    WaveTile& tile = tiles.emplace_back(Described(wanted));
    tile.chunks = static_cast<int>(own.chunks);
    tile.first_chunk = static_cast<int>(before.chunks);
    tile.first_position = static_cast<int>(before.positions);
    tile.first_pair = before.pairs;
    tile.first_partial = before.partials;
    tile.first_element = before.elements;
    tile.first_wanted = static_cast<int>(before.wanted);
    for (const auto count : kCounts) before.*count += own.*count;
  }
  stream_->Upload(std::as_bytes(std::span(tiles)), reinterpret_cast<std::byte*>(wave_.tiles));
  stream_->Upload(std::as_bytes(std::span(chunks)), reinterpret_cast<std::byte*>(wave_.chunks));
}

// Points the wave's arrays into the memory from `start` on, if that is given. Returns their size.
size_t Waves::LayOut(const Extent& extent, std::byte* start) {
  size_t bytes = 0;
  const auto take = [&]<typename T>(T*& array, int64_t size, bool needed = true) {
    array = needed && start != nullptr ? reinterpret_cast<T*>(start + bytes) : nullptr;
    if (needed) bytes += CeilDivide(size * int64_t{sizeof(T)}, kArrayAlignment) * kArrayAlignment;
  };
  Wave& wave = wave_;
  const bool budgets = job_ != Job::kReference;
  const bool ties = wave.method != BudgetMethod::kWorstCase;
  const bool measured = wave.method == BudgetMethod::kMeasured;
  const bool trends = job_ == Job::kTrends;
  const bool chops = measured && wave.precision.narrow_scores;
  const bool flushes = wave.precision.flush_below > 0;
  const int64_t slots = extent.tiles * kTileRows;

  take(wave.tiles, extent.tiles);
  take(wave.chunks, extent.chunks);
  take(wave.tile_of_block, extent.positions / kBlockKeys);
  for (Operand* operand : {&wave.call.keys, &wave.call.values}) {
    for (Part& part : operand->parts) {
      take(part.rows, extent.positions, part.stored != nullptr);
      take(part.scales, extent.positions, part.stored_scales != nullptr);
    }
  }
  take(wave.row_states, slots);
  take(wave.queries, slots * wave.call.key_steps * kStepElements);
  take(wave.query_scales, slots * wave.call.key_steps * kStepElements,
       call_.Problem().queries.IsScaled());
  take(wave.unit_queries, slots * wave.precision.qk_width, chops);

  take(wave.scores, extent.pairs);
  take(wave.exponentials, extent.pairs);
  take(wave.magnitudes, extent.pairs);
  take(wave.flushable, extent.pairs, flushes);
  take(wave.tilts, extent.pairs, wave.call.ruled);
  take(wave.cap_slopes, extent.pairs, wave.call.ruled);
  take(wave.score_errors, extent.pairs, wave.call.ruled);
  take(wave.chop_reaches, extent.pairs, chops);
  take(wave.chops, extent.pairs, chops && trends);
  for (uint16_t*& classes : wave.classes) take(classes, extent.pairs, ties);
  take(wave.tied, extent.pairs, ties);
  take(wave.key_errors, extent.pairs, measured);
  for (int i = 0; i < std::ssize(wave.projected); ++i)
    take(wave.projected[i], extent.pairs, trends || (measured && i < 2));

  take(wave.chunk_means, extent.partials);
  const std::array sizes = {budgets, budgets, ties, ties, budgets && flushes};
  for (size_t i = 0; i < sizes.size(); ++i) take(wave.chunk_sizes[i], extent.partials, sizes[i]);
  take(wave.chunk_errors, extent.chunks * kTileRows);
  take(wave.chunk_weights, extent.chunks * kTileRows, wave.keeps_partials);

  take(wave.means, extent.elements, budgets);
  for (size_t i = 0; i < sizes.size(); ++i) take(wave.sizes[i], extent.elements, sizes[i]);
  take(wave.split_totals, extent.elements, budgets && knows_splits_);
  take(wave.split_spreads, extent.elements, budgets && knows_splits_);
  take(wave.stretch_sums, 2 * extent.elements * wave.stretches, measured);
  take(wave.chains, extent.elements, measured);
  take(wave.allowances, extent.elements, budgets);
  take(wave.errors, extent.elements, budgets);
  take(wave.stored, extent.elements, budgets);
  for (double*& probe : wave.probes) take(probe, extent.elements, trends);
  take(wave.directions[0], extent.elements, measured);
  take(wave.directions[1], extent.elements, trends);
  take(wave.trend_budgets, extent.wanted, trends);
  return bytes;
}

void Waves::ForEach(const std::function<void()>& finish, const Execution& execution) {
  // The host runs no further ahead than this, so that it can report progress and be interrupted.
  constexpr size_t kWavesAhead = 32;
  wave_.tile_states = states_->Start();
  wave_.summaries = summaries_->Start();
  const std::unique_ptr<Gpu> beside = streams_ > 1 ? call_.Device().Beside() : nullptr;
  for (size_t i = 0; i < extents_.size(); ++i) {
    if (i % kWavesAhead == kWavesAhead - 1) {
      call_.Device().Fetch(nullptr, {});
      if (execution.progress)
        execution.progress(static_cast<double>(i) / static_cast<double>(extents_.size()));
    }
    ThrowIfInterrupted();
    const Extent& extent = extents_[i];
    stream_ = i % streams_ == 0 ? &call_.Device() : beside.get();
    LayOut(extent, room_->Start() + i % streams_ * wave_bytes_);
    wave_.tile_count = static_cast<int>(extent.tiles);
    wave_.chunk_count = static_cast<int>(extent.chunks);
    wave_.positions = static_cast<int>(extent.positions);
    wanted_ = extent.wanted;
    Describe();
    Weigh();
    SumValues();
    Launch("FinishRows", CeilDivide(Slots(), kWarp), kWarp);
    finish();
    wave_.first_tile += extent.tiles;
    wave_.tile_states += extent.tiles;
  }
}

void Waves::Launch(const std::string& kernel, int64_t blocks, int threads) const {
  // The short kernels go first, so that a long one is ready when the other stream's runs out.
  // So does all of a study, which the host waits for before it takes the verdict.
  const bool is_long =
      kernel.starts_with("Score") || kernel.starts_with("Weigh") || kernel.starts_with("SumValues");
  stream_->Launch({kernel.c_str(), blocks, threads, &wave_, !is_long || job_ == Job::kReference});
}

void Waves::LaunchBlockForEachSlot(const char* kernel, int threads) const {
  Launch(kernel, Slots(), threads);
}

void Waves::LaunchWarpForEachSlot(const char* kernel) const {
  Launch(kernel, Slots() * kWarp / kThreads);
}

void Waves::Weigh() const {
  Launch("LocateKeys", wave_.chunk_count);
  LaunchWarpForEachSlot("ReadQueries");
  const std::string reading = ReadingOf(wave_.call.keys, wave_.precision);
  Launch("Score" + (reading == ReadingOf(wave_.call.queries, wave_.precision) ? reading : "Any"),
         CeilDivide(wave_.positions, kThreads));
  Launch("StartRows", CeilDivide(Slots(), kWarp), kWarp);
  if (wave_.chop_reaches != nullptr) Launch("MeasureChops", wave_.positions / kWarp, kTileThreads);
  if (wave_.call.ruled || wave_.call.mask.entries != nullptr) LaunchBlockForEachSlot("ApplyRules");
  const bool plain = wave_.method != BudgetMethod::kMeasured && !wave_.call.ruled;
  LaunchBlockForEachSlot(plain ? "WeighPlain" : "WeighAny", kRowThreads);
  Launch("SetTops", CeilDivide(Slots(), kWarp), kWarp);
}

void Waves::SumValues() const {
  Launch("SumValues" + ReadingOf(wave_.call.values, wave_.precision),
         int64_t{wave_.chunk_count} * wave_.call.padded_width / kBlockChannels, kValueThreads);
}

void Waves::FindAllowances() const {
  if (wave_.keeps_partials)
    Launch("SumChunkWeights", int64_t{wave_.chunk_count} * kTileThreads / kThreads);
  if (wave_.method == BudgetMethod::kMeasured) {
    const int64_t blocks = wave_.tile_count * CeilDivide(wave_.call.width, kWarp);
    Launch("MeasureProducts", blocks * wave_.stretches, kTileThreads);
    Launch("MeasureLosses", blocks * wave_.stretches, kTileThreads);
    Launch("SetChains", blocks, kTileThreads);
  }
  Launch("FindAllowances",
         Slots() * CeilDivide(wave_.call.width, kBlockChannels) * kWarp / kThreads);
}

void Waves::TestSizes() const {
  Launch("ProjectOnError", wave_.positions / kWarp, kTileThreads);
  LaunchBlockForEachSlot("TestSizes", kWarp);
}

std::vector<RowTrendBudgets> Waves::BudgetTrends() const {
  Launch("SumProbes", wave_.chunk_count * CeilDivide(wave_.call.width, kWarp), kTileThreads);
  LaunchBlockForEachSlot("NormalizeProbes", kWideThreads);
  Launch("ProjectOnProbes", wave_.positions / kWarp, kTileThreads);
  LaunchBlockForEachSlot("BudgetTrends", kTrendThreads);
  std::vector<RowTrendBudgets> budgets(wanted_);
  stream_->Fetch(reinterpret_cast<const std::byte*>(wave_.trend_budgets),
                 std::as_writable_bytes(std::span(budgets)));
  return budgets;
}

void Waves::Summarize() {
  const int64_t blocks = CeilDivide(Slots(), kSummaryRows);
  Launch("Summarize", blocks);
  wave_.summaries += blocks;
}

}  // namespace lastbit::cuda
