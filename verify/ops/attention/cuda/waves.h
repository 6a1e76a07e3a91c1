// Cuts tiles into waves whose arrays fit a fixed share of the GPU's memory, and launches the steps
// that every job shares. How they are cut never changes a result.
#pragma once

#include <functional>
#include <optional>

#include "verify/ops/attention/cuda/device_call.h"
#include "verify/ops/attention/judge.h"

namespace lastbit::cuda {

// What is asked of each wave, which decides the arrays that it gets.
enum class Job { kReference, kElements, kSizes, kTrends };

class Waves {
 public:
  // `call` and `tiles` must outlive it. Throws OutOfGpuMemory if not even one tile at a time fits.
  Waves(const DeviceCall& call, std::span<const WantedRows> tiles, const Standard& standard,
        Job job);

  // For setting where results go.
  Wave& Common() { return wave_; }

  // Launches the steps up to the reference's sums, and then calls `finish`, for each wave in turn.
  void ForEach(const std::function<void()>& finish, const Execution& execution = {});

  // These act on the present wave.
  void SumValues() const;
  void FindAllowances() const;
  void TestSizes() const;
  std::vector<RowTrendBudgets> BudgetTrends() const;
  void LaunchBlockForEachSlot(const char* kernel, int threads = kThreads) const;
  void LaunchWarpForEachSlot(const char* kernel) const;
  // Adds to the results of `Summaries()`.
  void Summarize();

  std::vector<Summary> Summaries() const { return summaries_->Fetch(); }
  std::vector<TileState> States() const { return states_->Fetch(); }

 private:
  // What the sizes of a wave's arrays are in proportion to.
  struct Extent {
    int64_t tiles = 0;
    int64_t chunks = 0;
    int64_t positions = 0;
    int64_t pairs = 0;
    int64_t partials = 0;
    int64_t elements = 0;
    int64_t wanted = 0;
  };
  static constexpr std::array kCounts = {&Extent::tiles, &Extent::chunks,   &Extent::positions,
                                         &Extent::pairs, &Extent::partials, &Extent::elements,
                                         &Extent::wanted};

  Extent Cut(const WantedRows& wanted, std::vector<Chunk>& chunks) const;
  void Plan(size_t most_bytes);
  void Describe() const;
  size_t LayOut(const Extent& extent, std::byte* start);
  void Weigh() const;
  void Launch(const std::string& kernel, int64_t blocks, int threads = kThreads) const;
  int64_t Slots() const { return int64_t{wave_.tile_count} * kTileRows; }

  const DeviceCall& call_;
  std::span<const WantedRows> tiles_;
  Job job_;
  bool knows_splits_ = false;  // Of any request.
  Wave wave_;
  std::vector<Extent> extents_;
  int64_t wanted_ = 0;           // In the present wave.
  const Gpu* stream_ = nullptr;  // Of the present wave.
  // Waves take turns on two streams, so that the short kernels of one run beside the other's.
  size_t streams_ = 1;
  size_t wave_bytes_ = 0;
  std::optional<DeviceArray<std::byte>> room_;
  std::optional<DeviceArray<TileState>> states_;
  std::optional<DeviceArray<Summary>> summaries_;
};

}  // namespace lastbit::cuda
