// What a kernel returned, and how far a recipe's replay is from it.
#pragma once

#include <bitset>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "emulator/attention/replay.h"
#include "emulator/attention/resolve.h"

namespace lastbit {

// What the rows of a request were designed to reveal. Rows from a user's file reveal a little of
// everything.
enum class Focus {
  kScores,     // The matrix unit and the order of a dot product.
  kStructure,  // Tiles, their order, and splits.
  kExponent,   // How scores are scaled and the maximum is subtracted.
  kDivision,   // The division and the logarithm at the end of a split.
  kMerge,
  kSum,           // The last bits of the denominator.
  kAccumulation,  // The last bits of the numerator.
  kEdges,         // Underflow and empty rows.
  kSinks,
  kAny,
};

struct Observation {
  AttentionProblem problem;
  StoredOutputs outputs;
  std::vector<Focus> focus;   // One for each request, or empty for kAny.
  int whole_value_width = 0;  // Of the probe, if this is its sketch.
};

// One tile of rows, with the kernel's results for them.
struct Sample {
  std::shared_ptr<const Observation> observation;
  RowTile tile;
  Focus focus = Focus::kAny;
  std::bitset<kTileRows> compared;

  // In multiply-accumulates, with the other steps counted as a few more keys and elements.
  int64_t Work() const;

  // In a probe, the other tiles only repeat it.
  bool IsFirstOfRequest() const;
};

// Every tile, with all of its rows.
std::vector<Sample> SamplesOf(const std::shared_ptr<const Observation>& observation);

// A view of a probe that replays several times as fast. Designed requests set their scores with a
// few elements of the key, and a few output columns from each half show what all of them do.
inline constexpr int kSketchScoreElements = 32;
inline constexpr int kSketchColumns = 64;  // From each half.

// The tiles of `observation` that have such a view. Files have none.
std::vector<Sample> SketchesOf(const Observation& observation);

struct Mismatch {
  int64_t differing = 0;  // Output and LSE words.
  int64_t compared = 0;

  // Zero only if no word differs. It grows with the logarithm of each row's distance in ulps, so
  // that a search sees partial progress, and one noisy row cannot drown the others.
  double cost = 0;

  Mismatch& operator+=(const Mismatch& other);
  double MatchRate() const;
};

// Compares one recipe with samples, planning each observation's splits once.
class Comparer {
 public:
  explicit Comparer(const Recipe& recipe) : recipe_(recipe) {}
  Comparer(const Comparer&) = delete;

  Mismatch Compare(const Sample& sample);

  // Of all comparisons so far, in the time that the fastest unit takes for a multiply-accumulate.
  int64_t Work() const { return work_; }

 private:
  Recipe recipe_;
  int64_t work_ = 0;
  std::vector<std::pair<const Observation*, Replayer>> replayers_;
};

std::vector<Mismatch> CompareEach(const Recipe& recipe, std::span<const Sample> samples,
                                  int threads);
Mismatch Total(std::span<const Mismatch> mismatches);

}  // namespace lastbit
