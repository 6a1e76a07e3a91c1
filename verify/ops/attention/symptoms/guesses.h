// A guess is a mistake whose effect on a row can be computed. It becomes a symptom only if that
// gives the kernel's output, in the sampled rows that failed, to within rounding.
#pragma once

#include <optional>
#include <set>

#include "support/text.h"
#include "verify/engine/symptom.h"
#include "verify/ops/attention/symptoms/row.h"

namespace lastbit::symptoms {

// A misfit above this is more than rounding: three times that of a right kernel.
inline constexpr double kRounding = 1.5;

// The sizes that tiles and splits commonly have.
inline constexpr std::array<int64_t, 13> kUsualTiles = {4096, 2048, 1024, 512, 384, 256, 192,
                                                        128,  96,   64,   48,  32,  16};

// Of several ways in which a row could go wrong, the one that fits it.
struct Choice {
  const Row* row = nullptr;
  int64_t which = 0;
};

class Guesses {
 public:
  using Prediction = std::function<Numbers(const Row&)>;
  using Misfit = std::function<double(const Row&)>;

  // `rows` are finite, and not empty.
  Guesses(RowReader& reader, std::vector<Row> rows) : reader_(reader), rows_(std::move(rows)) {}

  RowReader& Reader() { return reader_; }
  const AttentionProblem& Problem() const { return reader_.Problem(); }
  const std::vector<Row>& Rows() const { return rows_; }
  // Whether the rows have keys enough that a fitted number could fail to fit.
  bool CanTestFits() const;

  // The rows' RMS misfit, if nearly all fit and it is under `share` of the reference's.
  std::optional<double> Test(const Misfit& misfit_of, double share = 0.5) const;
  void Add(double misfit, std::string key, Insight insight, std::string text, double size = 0);

  // For a mistake with nothing to fit. Returns whether it is one.
  bool Try(std::string key, std::string text, const Prediction& predict);

  // For one that may differ by row. `misfit_of` gets each of the row's `candidates`.
  void TryEach(std::string key, Insight insight,
               const std::function<std::vector<int64_t>(const Row&)>& candidates,
               const std::function<double(const Row&, int64_t)>& misfit_of,
               const std::function<std::string(const Choice&)>& text_of);

  bool Has(Insight insight) const;
  // Those that fit about as well as the best.
  std::vector<Symptom> Take();

 private:
  RowReader& reader_;
  std::vector<Row> rows_;
  std::vector<std::pair<double, Symptom>> fits_;
};

// The number that makes `cost` least: near the best of `starts`, which ascend.
double Minimize(const std::vector<double>& starts, const std::function<double(double)>& cost);

// The lengths that a tile or a split of this row commonly has.
std::set<int64_t> UsualSplitSizes(const Row& row);

// The numbers below `count`, but for `left_out`.
std::vector<int64_t> AllBut(int64_t count, int64_t left_out);

// "keys 64 to 69 of 70", with the query's position if its request has several.
std::string KeysText(const Row& row, KeyRange keys);

// Each of these tries one family. They are in the order of their cost.
void GuessMasks(Guesses& guesses);
void GuessKeyRanges(Guesses& guesses);
void GuessRowFactors(Guesses& guesses);
void GuessScores(Guesses& guesses);
void GuessChannels(Guesses& guesses);
void GuessUnderflow(Guesses& guesses);
void GuessSources(Guesses& guesses);
void GuessTables(Guesses& guesses);
void GuessSplits(Guesses& guesses);

}  // namespace lastbit::symptoms
