// One row of a failed call, with all that it takes to work out what a mistake would do to it. This
// is plain fp64 softmax: it ranks explanations, and no verdict depends on it.
#pragma once

#include <cmath>
#include <functional>
#include <map>

#include "emulator/attention/resolve.h"
#include "verify/ops/attention/symptoms/key_list.h"
#include "verify/profile/contract.h"

namespace lastbit::symptoms {

using OfPosition = std::function<double(int64_t)>;

struct Row {
  // The score that a scaled dot product gives under the call's cap, slopes and bias.
  double Capped(double x) const;
  double Alibi(int64_t key) const { return slope * static_cast<double>(key - alibi_zero); }
  double Bias(int64_t key) const;
  double Score(int64_t key, double x) const { return Capped(x) + Alibi(key) + Bias(key); }
  bool Sees(int64_t key) const {
    return key >= band.begin && key < band.end && scores[key] > -INFINITY;
  }

  // The softmax of `score_of` over `keys` and a sink, with an entry for each key of the list.
  Numbers Softmax(KeyRange keys, const OfPosition& score_of, double with_sink) const;
  // The sum of the values under these weights.
  Numbers Mix(const Numbers& key_weights) const;
  // The output if the keys that the row sees had these scores.
  Numbers Rescored(const OfPosition& score_of) const;
  // The output with scores from `with_query` and the keys of one list, and the values of another.
  Numbers Attended(std::span<const float> with_query, const KeyList& keys,
                   const KeyList& values) const;

  // The RMS distance of the kernel's output from `factor` times a prediction, in units of rounding.
  // A right kernel's is near 0.5. It is infinite for an empty prediction.
  double Misfit(const Numbers& prediction, double factor = 1) const;
  // The factor that makes it least.
  double Gain(const Numbers& prediction) const;

  const AttentionProblem* problem = nullptr;
  const KeyList* list = nullptr;
  int64_t index = 0;
  int64_t token = 0;
  int head = 0;
  int kv_head = 0;
  int64_t request = 0;
  int64_t length = 0;
  int64_t queries = 1;   // Of its request,
  int64_t query = 0;     // and its own place among them.
  int64_t position = 0;  // p
  KeyRange band;
  double slope = 0;
  int64_t alibi_zero = 0;
  double sink = -INFINITY;

  std::vector<float> q;
  Numbers scaled;   // sm_scale * q.k
  Numbers scores;   // Also outside the band. -inf where there is no key, or the mask hides it.
  Numbers weights;  // The reference's.
  double top = -INFINITY;
  double lse = -INFINITY;  // Of the keys alone, in base e.
  int64_t seen = 0;        // Keys.
  int64_t weighty = 0;     // Of those, the ones with over a thousandth of the top one's weight.
  Numbers reference;

  // The kernel's. Only `channels` is not folded.
  std::vector<float> channels;
  Numbers out;
  Numbers precision;  // Of each column: 1 / (its rounding variance * the columns that are not 0).
  int lit_columns = 0;
  double score_noise = 0;
  double error = 0;  // The reference's misfit.
};

// Makes rows of one call, which must outlive them, as must the reader.
class RowReader {
 public:
  RowReader(const Case& call, const Contract& contract, std::string_view dequantization);
  RowReader(const RowReader&) = delete;

  const AttentionProblem& Problem() const { return problem_; }
  const StoredOutputs& Outputs() const { return outputs_; }
  int64_t RequestOf(int64_t token) const;

  Row Read(int64_t index);
  // Without the kernel's side, and with the columns of another row.
  Row Reference(int64_t index, int columns);
  std::vector<float> Query(int64_t index) const;
  const KeyList& ListOf(int64_t request, int kv_head, int columns);
  KeyList NewList(const Request& request, int kv_head, int columns) const {
    return {problem_, form_, request, kv_head, columns};
  }
  // Row by row, with its padding. Empty if the call has none.
  const std::vector<int64_t>& BlockTable() const { return block_table_; }

 private:
  void AddPrecision(Row& row) const;

  AttentionProblem problem_;
  StoredOutputs outputs_;
  Dequantization form_;
  Format weight_format_;
  std::vector<int64_t> block_table_;
  std::map<std::array<int64_t, 3>, KeyList> lists_;
};

double AddLogs(double a, double b);

}  // namespace lastbit::symptoms
