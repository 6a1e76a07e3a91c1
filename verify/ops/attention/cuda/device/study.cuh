// The figures of traits/error_study.h, for tensors that stay on the GPU. No verdict depends on
// them.
#pragma once

#include "verify/ops/attention/cuda/device/values.cuh"

namespace lastbit::cuda {

// Of the present weights, with the sink.
inline double OutputOf(const Wave& wave, const RowSlot& slot, int channel) {
  const double sum = ChunkPlaces(wave, slot, channel).Sum(wave.chunk_means);
  return sum * slot.State().largest_weight * slot.State().factors.key_share;
}

inline int64_t StudiedIndex(const Wave& wave, const RowSlot& slot) {
  return (wave.first_tile + slot.TileIndex()) * kTileRows + slot.LaneInTile();
}

// These two take a block for each slot.
LASTBIT_KERNEL(KeepReference, kThreads, 1) {
  const RowSlot slot(wave, BlockIndex());
  if (!slot.Exists()) return;
  double* reference = wave.study.reference + StudiedIndex(wave, slot) * wave.call.width;
  for (int channel = ThreadIndex(); channel < wave.call.width; channel += kThreads) {
    reference[channel] = OutputOf(wave, slot, channel);
  }
}

LASTBIT_KERNEL(CompareWithReference, kThreads, 1) {
  const RowSlot slot(wave, BlockIndex());
  const Study& study = wave.study;
  const Format& format = wave.precision.out_format;
  const int width = wave.call.width;
  const int64_t first = StudiedIndex(wave, slot) * width;
  struct {
    double squared_errors[2], along[2], squares, normal, not_finite;
  } sums = {};
  for (int channel = ThreadIndex(); slot.Exists() && channel < width; channel += kThreads) {
    const double reference = study.reference[first + channel];
    const float outputs[] = {
        WholeRow(wave.call.out, slot.Index())[channel].element,
        RoundAsPromised(OutputOf(wave, slot, channel), format, wave.precision.truncates_output)};
    LASTBIT_UNROLL
    for (int i = 0; i < 2; ++i) {
      const double error = outputs[i] - reference;
      sums.squared_errors[i] += error * error;
      sums.along[i] += error * reference;
      const auto ulps = static_cast<float>(std::fabs(error) / (2 * format.HalfUlp(reference)));
      study.ulps[i][first + channel] = reference != 0 ? BitsOf(ulps) : ~0U;
    }
    sums.squares += reference * reference;
    sums.normal += std::fabs(reference) >= format.MinNormal() ? 1 : 0;
    sums.not_finite += std::isfinite(outputs[0]) ? 0 : 1;
  }
  BlockSum<kThreads>(sums);
  const bool counts = sums.normal > 0 && sums.not_finite == 0;
  for (int channel = ThreadIndex(); !counts && channel < width; channel += kThreads) {
    study.ulps[0][first + channel] = study.ulps[1][first + channel] = ~0U;
  }
  if (ThreadIndex() > 0) return;
  study.rows[StudiedIndex(wave, slot)] = {
      {sums.squared_errors[0] / sums.squares, sums.squared_errors[1] / sums.squares},
      {sums.along[0] / sums.squares, sums.along[1] / sums.squares},
      counts};
}

// A block for each of the four quantiles, which it finds a byte at a time.
LASTBIT_KERNEL(FindQuantiles, kWideThreads, 1) {
  static_assert(kWideThreads == 256);
  const uint32_t* values = wave.study.ulps[BlockIndex() / 2];
  auto& counts = Shared<Pack<uint32_t, 256>>().at;
  uint32_t found = 0;
  uint32_t rank = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[ThreadIndex()] = 0;
    SyncBlock();
    for (int64_t i = 16 * ThreadIndex(); i < wave.study.elements; i += 16 * kWideThreads) {
      const auto run = Load<Pack<uint32_t, 16>>(values + i);
      LASTBIT_UNROLL
      for (const uint32_t value : run.at) {
        if (value != ~0U && (value ^ found) >> shift < 256)
          AtomicAdd(&counts[value >> shift & 0xFF], 1);
      }
    }
    SyncBlock();
    if (shift == 24) {
      uint32_t total = 0;
      for (const uint32_t count : counts) total += count;
      rank = static_cast<uint32_t>((BlockIndex() % 2 == 0 ? 0.5 : 0.99) * (Larger(total, 1U) - 1));
    }
    uint32_t byte = 0;
    for (; byte < 255 && rank >= counts[byte]; ++byte) rank -= counts[byte];
    found |= byte << shift;
    SyncBlock();
  }
  if (ThreadIndex() == 0) wave.study.quantiles[BlockIndex()] = FloatOf(found);
}

}  // namespace lastbit::cuda
