// The values of a row's keys along directions. A key's weight errs by one factor in all channels,
// so along a direction its error counts once, however many channels there are. That is what makes
// tests along a direction far sharper than the test of each element.
#pragma once

#include <cmath>

#include "support/larger.h"

namespace lastbit {

// g = w.v of one key and of the reference. A kernel may round its weights anew for the second
// half of the channels, so the halves are kept apart.
struct Projected {
  float low;
  float high;
  float low_centre;
  float high_centre;

  float Whole() const { return low + high; }
  float Centred() const { return (low - low_centre) + (high - high_centre); }
  // What an error in the numerator and the denominator alike is multiplied by.
  float CentredSize() const { return std::fabs(low - low_centre) + std::fabs(high - high_centre); }
  // h: the same for a rounding, which reaches the denominator only if `summed` is 1.
  float Size(float summed) const {
    return Larger(std::fabs(low), summed * std::fabs(low - low_centre)) +
           Larger(std::fabs(high), summed * std::fabs(high - high_centre));
  }
};

inline int HalfOf(int channel, int width) { return channel < width / 2 ? 0 : 1; }

// g of the reference, in each half.
struct Centres {
  double halves[2] = {};

  double Size() const { return std::fabs(halves[0]) + std::fabs(halves[1]); }
};

// `component(channel)` is a float.
template <typename Row, typename Component>
Centres CentresOf(const Row& row, const Component& component) {
  using Team = typename Row::Team;
  double low = 0;
  double high = 0;
  for (int channel = Team::Rank(); channel < row.Width(); channel += Team::kSize) {
    const double term = component(channel) * row.Out(channel);
    if (HalfOf(channel, row.Width()) == 0) {
      low += term;
    } else {
      high += term;
    }
  }
  Team::Sum(low, high);
  return {{low, high}};
}

}  // namespace lastbit
