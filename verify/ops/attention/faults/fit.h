// How well a replay matches what a kernel returned, in units of its rounding noise.
#pragma once

#include "verify/ops/attention/faults/call_context.h"

namespace lastbit {

// One tile of rows as the kernel returned it.
struct ObservedTile {
  ObservedTile(const CallContext& context, const StoredOutputs& stored, const Contract& contract,
               const RowTile& rows, std::span<const float> row_ratios);

  RowTile tile;
  AttentionOutputs outputs;  // In the tile's order.
  Format lse_format;
  std::array<bool, kTileRows> failed = {};
  // How far two correct kernels can be apart: the length of a row's difference, and its LSE's.
  std::array<double, kTileRows> out_noise = {};
  std::array<double, kTileRows> lse_noise = {};
};

// What a fault's replay says about the rows seen so far.
class Fit {
 public:
  // `faulty` and `correct` are replays of the tile that differ only in the fault.
  void Add(const ObservedTile& observed, const AttentionOutputs& faulty,
           const AttentionOutputs& correct);

  // Whether the rows so far are too far off for later ones to help.
  bool IsRefuted() const { return !Explains(out_) || (!Explains(lse_) && out_.log_gain <= 0); }

  // Lower is better; nothing if the fault does not explain the failing rows.
  std::optional<double> Score() const;

  // Every row, failing or not, is matched to rounding noise or better.
  bool IsComplete() const;

  // The failing rows are so near the correct replay that only equal bits could confirm a fault.
  bool IsWithinNoise() const { return !gross_ && !exact_; }

  // Complete, and on numbers that another fault would be unlikely to give.
  bool IsConvincing() const { return IsComplete() && has_numbers_ && !IsWithinNoise(); }

  // The outputs of the failing rows are matched to rounding noise, and not by chance.
  bool IsClose() const {
    return out_.unexplained + out_.loose == 0 && (exact_ || gross_ || IsMuchNearer());
  }

  bool HasOnlyZeros() const { return has_only_zeros_; }
  bool IsContradicted() const;

  // Follows "Replaying it".
  std::string Evidence() const;

 private:
  // The outputs, or the LSEs.
  struct Tally {
    // Distances from the kernel's row, over the noise.
    void Add(bool failed, double faulty, double correct, double size);

    int unexplained = 0;      // Failing rows that the replay is far from.
    int loose = 0;            // Failing rows that it is near to, but not within the noise.
    int contradicted = 0;     // Passing rows that the fault would have spoilt.
    double log_distance = 0;  // Summed over the failing rows,
    double log_gain = 0;      // as is the log of the factor by which the fault cuts the distance.
  };

  bool Explains(const Tally& tally) const;
  bool IsMuchNearer() const;

  Tally out_;
  Tally lse_;
  int failing_rows_ = 0;
  bool exact_ = true;
  bool gross_ = false;  // A failing row is well outside the noise of the correct replay.
  bool has_only_zeros_ = true;
  bool has_numbers_ = false;  // A failing row holds more than NaN and zeros.
};

}  // namespace lastbit
