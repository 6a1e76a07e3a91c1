// The allowances of one tile of rows.
#pragma once

#include <span>
#include <vector>

#include "verify/ops/attention/budget/formulas/allowances.h"
#include "verify/ops/attention/budget/tile_sums.h"

namespace lastbit {

struct Element {
  double reference;
  double allowance;
};

// A kernel's outputs for a tile, beside the reference. Each is laid out [lane][channel].
struct TileOutputs {
  std::span<const double> errors = {};
  std::span<const Element> elements = {};
  std::span<const float> stored = {};
};

// One lane of a tile, as the formulas' `Row`.
class TileRow : public RowAllowances {
 public:
  using Team = OneThread;

  TileRow(const TileSums& tile, int lane, const RowFactors& factors, const Precision& precision,
          const TileOutputs& outputs)
      : RowAllowances(tile.rows[lane], factors, precision),
        tile_(tile),
        lane_(lane),
        first_(static_cast<size_t>(lane) * tile.width),
        outputs_(outputs) {}

  int Width() const { return tile_.width; }
  ChannelSums At(size_t channel) const { return tile_.At(channel * kTileRows + lane_); }
  double Out(size_t channel) const { return Reference(tile_.mean[channel * kTileRows + lane_]); }
  double Allowance(size_t channel) const { return outputs_.elements[first_ + channel].allowance; }
  float Stored(size_t channel) const { return outputs_.stored[first_ + channel]; }
  double Error(size_t channel) const { return outputs_.errors[first_ + channel]; }

 private:
  const TileSums& tile_;
  int lane_;
  size_t first_;
  TileOutputs outputs_;
};

class Allowances {
 public:
  // The arguments must outlive it.
  Allowances(const TileSums& sums, const Precision& precision);

  TileRow Row(int lane, const TileOutputs& outputs = {}) const {
    return {sums_, lane, factors_[lane], precision_, outputs};
  }

  bool IsEmpty(int lane) const { return sums_.rows[lane].empty; }
  double Reference(int lane, int channel) const { return Row(lane).Out(channel); }
  double ReferenceLse(int lane) const { return Row(lane).ReferenceLse(); }

  Terms Allowance(int lane, int channel) const;
  // Laid out [lane][channel].
  std::vector<Element> Elements() const;
  Terms LseAllowance(int lane, const Format& stored_as) const;

  const RowFactors& Factors(int lane) const { return factors_[lane]; }
  static size_t Index(int lane, int channel) {
    return static_cast<size_t>(channel) * kTileRows + lane;
  }

 private:
  const TileSums& sums_;
  const Precision& precision_;
  PerLane<RowFactors> factors_;
};

}  // namespace lastbit
