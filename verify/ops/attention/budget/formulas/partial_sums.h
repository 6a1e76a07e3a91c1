// How large the partial sums of a series can get, in the orders in which kernels add.
#pragma once

#include <cmath>
#include <cstdint>

#include "support/larger.h"

namespace lastbit {

// No matrix instruction takes fewer terms, so partial sums are looked at this often.
inline constexpr int kRunLength = 16;
inline constexpr int kWays = kRunLength / 2;

// One series in each lane. A kernel's partial sum is taken to be over consecutive terms, forward or
// backward, or over terms or runs that are dealt out in turn to 2, 4 or 8 sums.
template <int kLanes>
class PartialSums {
 public:
  // Adds `term(k, lane)` for each k below kRunLength. `run` counts the calls.
  template <typename Term>
  void AddRun(int64_t run, const Term& term) {
    const auto turn = static_cast<int>(run % kWays);
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      float sum = 0;
      float peak = 0;
      float squares = 0;
#pragma GCC unroll 8
      for (int way = 0; way < kWays; ++way) {
        const float first = term(way, lane);
        const float second = term(way + kWays, lane);
        by_term_[way][lane] += first + second;
        sum += first + second;
        peak = Larger(Larger(std::fabs(first), std::fabs(second)), peak);
        squares += first * first + second * second;
      }
      if constexpr (kLanes > 1) {
        by_run_[turn][lane] += sum;
      } else {  // A GPU cannot index its registers.
        for (int way = 0; way < kWays; ++way) by_run_[way][lane] += way == turn ? sum : 0;
      }
      total_[lane] += sum;
      // The best run that ends here either extends the best before, or is empty.
      rising_[lane] = Larger(rising_[lane] + sum, 0.0F);
      falling_[lane] = Larger(falling_[lane] - sum, 0.0F);
      rise_[lane] = Larger(rising_[lane], rise_[lane]);
      drop_[lane] = Larger(falling_[lane], drop_[lane]);
      travel_[lane] += std::fabs(sum);
      peaks_[lane] += peak;
      peak_[lane] = Larger(peak, peak_[lane]);
      squares_[lane] += squares;
    }
  }

  // Adds the terms of `later`, which come after a whole number of turns.
  void Append(const PartialSums& later) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int way = 0; way < kWays; ++way) {
        by_term_[way][lane] += later.by_term_[way][lane];
        by_run_[way][lane] += later.by_run_[way][lane];
      }
      // Its best run from the start is all of it, less its worst run to the end.
      const float total = later.total_[lane];
      const float rise = rising_[lane] + (total + later.falling_[lane]);
      const float drop = falling_[lane] + (later.rising_[lane] - total);
      rise_[lane] = Larger(Larger(rise, later.rise_[lane]), rise_[lane]);
      drop_[lane] = Larger(Larger(drop, later.drop_[lane]), drop_[lane]);
      rising_[lane] = Larger(rising_[lane] + total, later.rising_[lane]);
      falling_[lane] = Larger(falling_[lane] - total, later.falling_[lane]);
      total_[lane] += total;
      travel_[lane] += later.travel_[lane];
      peaks_[lane] += later.peaks_[lane];
      peak_[lane] = Larger(later.peak_[lane], peak_[lane]);
      squares_[lane] += later.squares_[lane];
    }
  }

  float Total(int lane) const { return total_[lane]; }
  float OfWay(int way, int lane) const { return by_term_[way][lane]; }
  // The largest positive partial sum, and the size of the largest negative one.
  float Highest(int lane) const { return Larger(rise_[lane], DealtOut(lane, 1)); }
  float Lowest(int lane) const { return Larger(drop_[lane], DealtOut(lane, -1)); }
  // Of any partial sum or term.
  float Largest(int lane) const { return Larger(Larger(Highest(lane), Lowest(lane)), peak_[lane]); }
  // The same for one sum of consecutive terms, which may start anywhere and wrap round.
  float LargestInOneChain(int lane) const {
    const float upward = Larger(rise_[lane], total_[lane] + drop_[lane]);
    const float downward = Larger(drop_[lane], rise_[lane] - total_[lane]);
    return Larger(Larger(upward, downward), peak_[lane]);
  }
  // Sums over the runs, of |the run's sum| and of its largest term.
  float Travel(int lane) const { return travel_[lane]; }
  float Peaks(int lane) const { return peaks_[lane]; }
  float RootSumSquare(int lane) const { return std::sqrt(squares_[lane]); }

 private:
  float DealtOut(int lane, float sign) const {
    float terms = 0;
    float runs = 0;
#pragma GCC unroll 8
    for (int way = 0; way < kWays; ++way) {
      terms += Larger(sign * by_term_[way][lane], 0.0F);
      runs += Larger(sign * by_run_[way][lane], 0.0F);
    }
    return Larger(terms, runs);
  }

  float by_term_[kWays][kLanes] = {};
  float by_run_[kWays][kLanes] = {};
  float total_[kLanes] = {};
  float rising_[kLanes] = {};
  float falling_[kLanes] = {};
  float rise_[kLanes] = {};
  float drop_[kLanes] = {};
  float travel_[kLanes] = {};
  float peaks_[kLanes] = {};
  float peak_[kLanes] = {};
  float squares_[kLanes] = {};
};

}  // namespace lastbit
