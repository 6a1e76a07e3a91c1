// Guesses in which small weights underflow the type that they are multiplied in.
#include "numerics/format.h"
#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

struct Underflow {
  const Format* format;
  bool flushes;          // Else subnormal weights are rounded.
  bool reaches_the_sum;  // Else the denominator sums the weights as they were.
};

// Weights are taken against the running maximum, which moves once in each tile.
Numbers Underflowed(const Row& row, const Underflow& underflow, int64_t tile) {
  Numbers weights = row.weights;
  double top = 0;
  double lost = 0;
  for (int64_t first = 0; first < row.band.end; first += tile) {
    const KeyRange keys = {std::max(first, row.band.begin), std::min(first + tile, row.band.end)};
    for (int64_t key = keys.begin; key < keys.end; ++key) top = std::max(top, weights[key]);
    const double quantum = 2 * underflow.format->HalfUlp(0) * top;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (!(weights[key] < underflow.format->MinNormal() * top)) continue;
      const double kept = underflow.flushes ? 0 : std::round(weights[key] / quantum) * quantum;
      lost += weights[key] - kept;
      weights[key] = kept;
    }
  }
  if (underflow.reaches_the_sum) {
    for (double& weight : weights) weight /= 1 - lost;
  }
  return row.Mix(weights);
}

void TryUnderflow(Guesses& guesses, const Underflow& underflow) {
  const Format& format = *underflow.format;
  const double limit = underflow.flushes ? format.MinNormal() : format.HalfUlp(0);
  guesses.TryEach(
      Text("underflow/{} {}", format.name, underflow.flushes), Insight::kCause,
      [](const Row& row) {
        return std::vector<int64_t>{32, 64, 128, std::max<int64_t>(row.band.end, 1)};
      },
      [&](const Row& row, int64_t tile) { return row.Misfit(Underflowed(row, underflow, tile)); },
      [&](const Choice& /*choice*/) {
        return Text(
            "Weights below 2^{} of the largest are lost, as when they {} {}", std::ilogb(limit),
            underflow.flushes ? "are flushed to zero as subnormals of" : "underflow, unscaled, in",
            format.name);
      });
}

}  // namespace

void GuessUnderflow(Guesses& guesses) {
  if (!guesses.CanTestFits()) return;
  for (const Format* format : {&kE4m3, &kFp16}) {
    for (const bool flushes : {false, true}) {
      for (const bool reaches_the_sum : {false, true})
        TryUnderflow(guesses, {format, flushes, reaches_the_sum});
    }
  }
}

}  // namespace lastbit::symptoms
