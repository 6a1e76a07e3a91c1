// The designs of single requests. docs/identify.md explains what each reveals.
#pragma once

#include <utility>
#include <vector>

#include "support/random.h"
#include "verify/identify/probes.h"

namespace lastbit {

// Head h takes query h mod kPatterns.
inline constexpr int kPatterns = 16;

struct ProbeRequest {
  Focus focus;
  int64_t length;
  std::vector<float> queries;  // [kPatterns][qk_width]
  std::vector<float> keys;     // [length][qk_width]
};

class RequestDesigner {
 public:
  RequestDesigner(const ProbeShape& shape, double sm_scale, Random& random,
                  std::vector<float> sinks)
      : shape_(shape), sm_scale_(sm_scale), random_(random), sinks_(std::move(sinks)) {}

  // Ordinary random values.
  ProbeRequest Plain(int64_t length);

  // Huge products that cancel, so that each score is the matrix unit's rounding error.
  ProbeRequest CancellingScores(int64_t length);

  // Scores that rise along some rows and fall along others, so that the maximum against which a
  // weight is rounded depends on every tile and split boundary.
  ProbeRequest Ramps(int64_t length);

  // Exact scores so large that rounding them once moves a weight by several percent.
  ProbeRequest Offset(int64_t length);

  // Numerators that put the outputs on a ladder of fp32 steps across a rounding tie. Where the
  // output flips is the denominator to its last bit, with no need of an LSE.
  ProbeRequest Vernier(int64_t length);

  // The same for a kernel that sums its weights after rounding them.
  ProbeRequest RoundedVernier(int64_t length);

  // Pairs of keys with equal scores and opposite values, which leave only rounding errors.
  ProbeRequest CancellingValues(int64_t length);

  // Equal scores, and values whose mean is a rounding tie. `length` is at least kMostTied. The
  // keys that count are the first few and the last few.
  static constexpr int64_t kMostTied = 62;
  ProbeRequest Ties(int64_t length);

  // Weights on a ladder of fp32 steps across a rounding tie. Every other key has the top score.
  ProbeRequest WeightTies(int64_t length);

  // One key whose share beside the sink is a short fraction, and values that it takes to a tie.
  // Rounding a partial result loses nothing of them. It needs sinks.
  ProbeRequest SinkTies(int64_t length);

  // A few keys far apart, so that each has a split or a tile to itself, whose weighted values
  // cancel.
  ProbeRequest CancellingParts(int64_t length);

  // The same few keys under a vernier.
  ProbeRequest VernierOfParts(int64_t length);

  // Keys that get no weight beside those of any other design.
  ProbeRequest Weightless(int64_t length);

  // Weights and outputs around the smallest normal fp32 number.
  ProbeRequest Underflow(int64_t length);

 private:
  ProbeRequest Blank(Focus focus, int64_t length) const;

  // Each pattern's query picks out one element of the key, which is then its score.
  ProbeRequest WithOwnScores(Focus focus, int64_t length) const;

  void SetLogit(ProbeRequest& request, int64_t key, int pattern, double logit) const;
  double WeightOf(ProbeRequest& request, int64_t key, int pattern) const;

  // Only `keys` have weight, with logits down to -depth that rise along the list if `sorted`.
  ProbeRequest WithLogits(Focus focus, int64_t length, const std::vector<int64_t>& keys,
                          double depth, bool sorted);
  void AddVernier(ProbeRequest& request, int64_t first_reader, const Format& summed_as);

  // Far apart, and by turns in rising and falling order. If their scores rise in the order in which
  // a kernel meets them, each has a weight of exactly 1 until it is rescaled.
  std::vector<int64_t> FewKeys(int64_t length);

  float* Query(ProbeRequest& request, int pattern) const;
  float* Key(ProbeRequest& request, int64_t key) const;
  void FillValue(ProbeRequest& request, int64_t key, double size);
  float Rounded(double x) const;

  // Writes kDigits ever smaller numbers that add up to the score of `logit`.
  void Spell(double logit, float* digits) const;

  double SinkOf(int pattern) const;  // -inf without sinks.

  const ProbeShape& shape_;
  double sm_scale_;
  Random& random_;
  std::vector<float> sinks_;  // One for each head, or none.
  bool backward_ = false;
};

}  // namespace lastbit
